"""Adds LoRA adapters to a running vLLM, and removes them.

vLLM reads an adapter's folder again whenever it has evicted it, and dies if that fails, so it gets a private
copy. It keys its prefix cache by the adapter's name, so each load gets a name of its own.
"""

import asyncio
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import safe_open
from vllm.lora.request import LoRARequest
from vllm.lora.resolver import LoRAResolver, LoRAResolverRegistry

from dpmesh.replica._engines.engine import AdapterError
from dpmesh.replica._engines.fingerprint import adapter_files, adapter_version, fingerprint, identity

# The caller's id, how often it has asked for a new load, whether the weights are 3D, and the path.
_BY_PATH = re.compile(r"adapter:\d+(?:\.\d+)?(?P<is_3d>\.3d)?:(?P<path>.*)", re.DOTALL)
_WRAPPING = re.compile(r"Call to \w+ method failed: |Worker failed with error '|', please check the stack .*")
_HIDDEN_AXES = {".q_proj.lora_A.weight": 1, ".o_proj.lora_B.weight": 0, ".down_proj.lora_B.weight": 0}


class Library:
    """The adapters of one vLLM engine, by callers' names and by vLLM's own ids."""

    def __init__(self, llm: Any, served: Any, versions: dict[int, int], scratch: Path) -> None:
        """`served` is vLLM's registry of model names. `versions` is kept up to date, by vLLM's id."""
        self.llm, self.served, self.versions = llm, served, versions
        self.offered: dict[str, int] = {}  # Engine.adapters
        self.names: dict[int, str] = {}  # as callers know them
        for name, lora in served.lora_requests.items():  # from --lora-modules
            self.offered[name] = versions[lora.lora_int_id] = fingerprint(name, identity(lora.path))
        own_name = served.model_name
        served.model_name = lambda lora=None: (lora and self.names.get(lora.lora_int_id)) or own_name(lora)
        parallel = llm.vllm_config.parallel_config
        self._scratch = None if parallel.nnodes > 1 or parallel.use_ray else scratch  # unseen by other hosts

    async def load(self, name: str, source: str) -> "_Loaded":
        number = self.served.lora_id_counter.inc(1)
        copy = self._scratch and self._scratch / str(number)
        adapter = _Loaded(self, name, LoRARequest(f"{name}@{number}", number, source), copy)
        try:
            folder = await asyncio.to_thread(_fetch, source, copy)
            adapter.version = await asyncio.to_thread(adapter_version, name, folder)
            adapter.request.lora_path = str(folder)
            await asyncio.to_thread(_check_width, folder, self.llm.model_config)
            await self.llm.add_lora(adapter.request)
        except Exception as error:
            await adapter.unload()
            text = _WRAPPING.sub("", str(error)).replace(adapter.request.lora_path, source)
            raise AdapterError(text or type(error).__name__) from error
        self.names[number], self.versions[number] = name, adapter.version
        return adapter


@dataclass
class _Loaded:
    """One load of an adapter, with its private copy of the files."""

    library: Library
    name: str
    request: Any
    copy: Path | None
    version: int = 0

    def serve(self) -> None:
        self.library.served.lora_requests[self.name] = self.request
        self.library.offered[self.name] = self.version

    def withdraw(self) -> None:
        del self.library.served.lora_requests[self.name], self.library.offered[self.name]

    async def unload(self) -> None:
        library, number = self.library, self.request.lora_int_id
        library.names.pop(number, None)
        library.versions.pop(number, None)
        if self.copy:
            shutil.rmtree(self.copy, ignore_errors=True)
        with suppress(Exception):  # from an engine that has died, which is noticed elsewhere
            await library.llm.remove_lora(number)


def _fetch(source: str, copy: Path | None) -> Path:
    if not os.path.isabs(source):
        if copy is None:
            raise AdapterError("a replica that spans hosts needs a folder that is on all of them")
        source = snapshot_download(source, allow_patterns="adapter_*")
    files = adapter_files(Path(source))
    if copy is None:
        return Path(source)
    copy.mkdir(parents=True)
    for file in files:
        shutil.copyfile(file, copy / file.name)
    return copy


def _check_width(folder: Path, model: Any) -> None:
    """vLLM pads an adapter that was made for a narrower model, and serves nonsense."""
    if model.is_multimodal_model or not (file := folder / "adapter_model.safetensors").exists():
        return
    with safe_open(file, "pt") as tensors:
        widths = {
            tensors.get_slice(name).get_shape()[axis]
            for name in tensors.keys()  # noqa: SIM118
            for ending, axis in _HIDDEN_AXES.items()
            if name.endswith(ending)
        }
    if widths and model.get_hidden_size() not in widths:
        sizes = f"its hidden size is {min(widths)}, not {model.get_hidden_size()}"
        raise AdapterError(f"it was made for another model: {sizes}")


class _ByPath(LoRAResolver):
    """Lets the owner of a private mesh name an adapter by its path in each request, as `vllm.LLM` does."""

    async def resolve_lora(self, base_model_name: str, lora_name: str) -> LoRARequest | None:
        if not (named := _BY_PATH.fullmatch(lora_name)):
            return None
        if os.path.isabs(path := named["path"]):
            try:
                await asyncio.to_thread(adapter_files, Path(path))
            except AdapterError as error:  # vLLM would only say that it could not be loaded
                raise ValueError(str(error)) from None
        # vLLM replaces the id.
        return LoRARequest(lora_name, 1, path, is_3d_lora_weight=bool(named["is_3d"]))


def allow_paths() -> None:
    os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    LoRAResolverRegistry.register_resolver("dpmesh", _ByPath())
