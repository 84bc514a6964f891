"""Lets the owner of a private mesh name a LoRA adapter by its path in each request, as `vllm.LLM` does."""

import os

from vllm.lora.request import LoRARequest
from vllm.lora.resolver import LoRAResolver, LoRAResolverRegistry

_PREFIX = "adapter:"  # then the caller's id, a colon and the path


class _ByPath(LoRAResolver):
    async def resolve_lora(self, base_model_name: str, lora_name: str) -> LoRARequest | None:
        if not lora_name.startswith(_PREFIX):
            return None
        path = lora_name.removeprefix(_PREFIX).partition(":")[2]
        return LoRARequest(lora_name, 1, path)  # vLLM replaces the id


def allow_paths() -> None:
    os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    LoRAResolverRegistry.register_resolver("dpmesh", _ByPath())
