"""Tells one set of weights from another, quickly and in the same way on every host."""

import json
import os
import re
from collections.abc import Iterable
from hashlib import blake2b
from pathlib import Path

from dpmesh.replica._engines.engine import AdapterError

_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".gguf"),
    *(".json", ".jinja", ".model", ".tiktoken", ".txt", ".py"),
)
_WHOLE_FILE_BYTES = 64 << 20
_SAMPLES, _SAMPLE_BYTES = 256, 4096  # of a larger file


def fingerprint(*parts: object) -> int:
    """Hashes the parts to 64 bits. The result is never zero, which stands for unknown."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) or 1


def identity(source: str, commit: str | None = None) -> object:
    """What a model's or an adapter's name stands for: a folder's contents, or a commit on the Hub."""
    if not os.path.exists(source):
        return commit if _is_commit(commit) else [source, commit]
    path = Path(source).resolve()
    if path.parent.name == "snapshots" and _is_commit(path.name):
        return path.name  # the Hub's cache holds only the files that this host has needed
    return _digests(path.iterdir()) if path.is_dir() else _digest(path)


def cached_commit(repo: str, revision: str | None, cache: str) -> str | None:
    """The commit that was loaded, for when the Hub would not name it, as after a 429. Or else `revision`."""
    reference = Path(cache, f"models--{repo.replace('/', '--')}", "refs", revision or "main")
    try:
        return reference.read_text().strip()
    except OSError:
        return revision


def adapter_version(name: str, folder: Path) -> int:
    return fingerprint(name, _digests(adapter_files(folder)))


def adapter_files(folder: Path) -> list[Path]:
    """Lists the files that vLLM reads, without the rest of a training checkpoint."""
    if not folder.is_dir():
        raise AdapterError(f"there is no folder {folder}")
    if not (folder / "adapter_config.json").is_file():
        raise AdapterError(f"{folder} has no adapter_config.json")
    return [file for file in folder.glob("adapter_*") if file.is_file()]


def _is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


def _digests(files: Iterable[Path]) -> dict[str, str]:
    named = (file for file in files if file.suffix in _SUFFIXES and not file.name.startswith("."))
    return {file.name: _digest(file) for file in named if file.is_file() and os.access(file, os.R_OK)}


def _digest(path: Path) -> str:
    size = path.stat().st_size
    digest = blake2b(b"%d " % size, digest_size=16)
    with path.open("rb", buffering=0) as file:
        if size <= _WHOLE_FILE_BYTES:
            digest.update(file.readall())
        else:
            for index in range(_SAMPLES):
                file.seek((size - _SAMPLE_BYTES) * index // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
