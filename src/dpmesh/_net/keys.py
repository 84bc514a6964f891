"""Reads callers' keys from flags, the environment and the key file, and follows that file's changes."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from dpmesh._errors import UsageError
from dpmesh._net.credentials import check_secret, read_text
from dpmesh._net.gate import digest
from dpmesh._net.reloading import Reloading
from dpmesh.v1.operations_pb2 import ApiKey

KEY_VARIABLES = ("DPCTL_API_KEYS", "VLLM_API_KEY")  # each may hold callers' keys
DEFAULT_MAX_REQUESTS = 10_000
MAX_KEYS = 20_000
_OPTIONS = ("tenant", "priority", "max-requests", "tokens-per-minute")


class KeyFile(NamedTuple):
    """A key file's text, and all the keys that count with it."""

    text: str
    keys: list[ApiKey]


def key_lines(given: Sequence[str]) -> dict[str, str]:
    """Each key from the flags and the environment, as it was written and by where that was."""
    lines = {f"--api-key number {number}": line for number, line in enumerate(given, 1)}
    for name in KEY_VARIABLES[:1] if given else KEY_VARIABLES:  # as in vLLM, the flag overrides its variable
        lines |= _lines(name, os.environ.get(name, ""))
    return lines


def _lines(source: str, text: str) -> dict[str, str]:
    return {
        f"{source}, line {number}": line
        for number, line in enumerate(text.splitlines(), 1)
        if line.strip(" \t,;") and not line.lstrip().startswith("#")
    }


def reloading_keys(given: Sequence[str], file: str | None, token: str | None) -> Reloading[KeyFile]:
    fixed = key_lines(given)

    def load() -> KeyFile:
        text = read_text(file) if file else ""
        if not (lines := _lines(str(file), text)) and file:
            raise UsageError(f"{file} holds no key")
        return KeyFile(text, _parse_keys(fixed | lines, token))

    return Reloading([file] if file else [], load)


class CheckedCopy:
    """The key file's last good text, for a child process to read in its place.

    A typo then cannot stop the child from starting again. The copy is in memory, and in no folder.
    """

    def __init__(self, keys: Reloading[KeyFile], fd: int) -> None:
        self.fd = fd  # which the child must inherit
        self.flag = f"--api-key-file=/proc/self/fd/{fd}"
        self._keys = keys
        self._write(keys.value)

    def _write(self, file: KeyFile) -> None:
        os.ftruncate(self.fd, os.pwrite(self.fd, file.text.encode(), 0))

    async def follow(self, say: Callable[[str], None]) -> NoReturn:
        await self._keys.follow(say, self._write)


@contextmanager
def checked_copy(keys: Reloading[KeyFile]) -> Iterator[CheckedCopy]:
    with open(os.memfd_create("keys"), "wb") as memory:
        yield CheckedCopy(keys, memory.fileno())


def _parse_keys(lines: dict[str, str], token: str | None) -> list[ApiKey]:
    if len(lines) > MAX_KEYS:
        raise UsageError(f"there are {len(lines)} API keys; the limit is {MAX_KEYS}")
    keys: dict[bytes, ApiKey] = {}
    for where, line in lines.items():
        key = _parse_key(line, where)
        if token and key.digest == digest(token):
            raise UsageError(f"{where}: an API key must differ from the mesh token")
        if keys.setdefault(key.digest, key) != key:
            raise UsageError(f"{where}: this key was given before, with other options")
    return list(keys.values())


def _parse_key(line: str, where: str) -> ApiKey:
    """No message quotes the line, since any word of it could be a key."""
    secret, *words = line.replace(",", " ").replace(";", " ").split() or [""]
    check_secret(secret, f"{where}: the key")
    if secret.lower().startswith(tuple(f"{name}=" for name in _OPTIONS)):
        raise UsageError(f"{where}: the key must come first")
    pairs = [word.partition("=") for word in words]
    options = {name.lower().replace("_", "-"): value for name, _, value in pairs}
    if not options.keys() <= set(_OPTIONS) or not all(options.values()):
        known = "tenant=NAME, priority=batch, max-requests=N and tokens-per-minute=N"
        raise UsageError(f"{where}: after the key, write only {known}")
    priority = options.get("priority", "interactive").lower()
    tenant = options.get("tenant", f"key-{digest(secret).hex()[:8]}")
    if priority not in ("interactive", "batch"):
        raise UsageError(f"{where}: priority must be interactive or batch")
    for name in _OPTIONS[2:]:
        limit = options.get(name, "1")
        if not (limit.isascii() and limit.isdigit() and len(limit) < 10 and int(limit)):
            raise UsageError(f"{where}: {name} must be a whole number from 1 to 999999999")
    if len(tenant) > 256 or not tenant.isprintable():
        raise UsageError(f"{where}: a tenant's name must be at most 256 printable characters")
    return ApiKey(
        digest=digest(secret),
        tenant=tenant,
        batch_only=priority == "batch",
        max_requests=int(options.get("max-requests", DEFAULT_MAX_REQUESTS)),
        tokens_per_minute=int(options.get("tokens-per-minute", 0)),
    )
