"""Stops vLLM's engine, puts it to sleep and has its workers load other weights."""

import asyncio
import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import safe_open

from dpmesh.replica._engines.engine import WeightsError
from dpmesh.replica._engines.fingerprint import fingerprint, identity
from dpmesh.replica._engines.vllm.kv.cache import CoreCache
from dpmesh.replica._engines.vllm.proxy import EngineProxy

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
_SIZES = ("hidden_size", "num_hidden_layers", "intermediate_size", "num_attention_heads", "vocab_size")


class VllmPausing:
    """The `Pausable` half of `VllmEngine`. It tells vLLM to keep requests, as its other modes vary."""

    _llm: Any
    _proxy: EngineProxy
    _cache: CoreCache
    _has_kv_cache = True
    _loaded_identity = 0  # of files that it has loaded and has yet to give a version

    @property
    def can_sleep(self) -> bool:
        """On a CPU, sleep is only a pause."""
        config = self._llm.vllm_config
        return bool(config.model_config.enable_sleep_mode or config.device_config.device_type == "cpu")

    async def find_weights(self, source: str) -> tuple[str, int]:
        try:
            return await asyncio.to_thread(_find, source, self._llm.model_config.hf_config)
        except WeightsError:
            raise
        except Exception as error:
            raise WeightsError(f"{source} cannot be read: {error}") from error

    async def abort_all(self) -> None:
        await self._proxy.abort_all()

    async def pause(self) -> None:
        await self._llm.pause_generation(mode="keep", clear_cache=False)

    async def load_weights(self, place: str | None) -> None:
        await self._llm.pause_generation(mode="keep", clear_cache=True)  # vLLM may then borrow its memory
        await self._llm.collective_rpc("reload_weights", kwargs={"weights_path": place})
        self._loaded_identity = fingerprint(await asyncio.to_thread(identity, place)) if place else 0

    async def take_version(self, version: int) -> None:
        if not await self._llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise RuntimeError("the prefix cache could not be cleared")
        await self._cache.take_version(version, self._loaded_identity)
        self._loaded_identity = 0
        await self._llm.reset_encoder_cache()
        await self._llm.update_weight_version(str(version))

    async def sleep(self, level: int) -> None:
        self._has_kv_cache = False
        await self._llm.sleep(level, "keep")

    async def wake_weights(self) -> None:
        await self._llm.wake_up(["weights"])

    async def resume(self) -> None:
        if not self._has_kv_cache:
            await self._llm.wake_up()
            self._has_kv_cache = True
        await self._llm.resume_generation()


def _find(source: str, loaded: Any) -> tuple[str, int]:
    """A load that fails halfway ruins the engine, so this looks for all that it can find beforehand."""
    patterns = ["*.safetensors", "*.json"]
    folder = Path(source if os.path.isabs(source) else snapshot_download(source, allow_patterns=patterns))
    if not folder.is_dir():
        raise WeightsError(f"there is no folder {folder}")
    files = [file for kind in _WEIGHT_FILES for file in folder.glob(kind) if "adapter_" not in file.name]
    if not files:
        hint = "; for an adapter, use `dpctl lora add`" * (folder / "adapter_config.json").exists()
        raise WeightsError(f"{folder} has no safetensors files of a model{hint}")
    for index in folder.glob("*.safetensors.index.json"):
        for name in set(json.loads(index.read_bytes())["weight_map"].values()):
            if not (folder / name).is_file():
                raise WeightsError(f"{folder} lacks {name}")
    for file in (file for file in files if file.suffix == ".safetensors"):
        with safe_open(file, "pt"):  # which checks its size against its header
            pass
    if (config := folder / "config.json").exists():
        given = json.loads(config.read_bytes())
        for name in ("model_type", *_SIZES):
            if name in given and (own := getattr(loaded, name, given[name])) != given[name]:
                raise WeightsError(f"{folder} holds another model: its {name} is {given[name]}, not {own}")
    return str(folder), fingerprint(identity(str(folder)))
