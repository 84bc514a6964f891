"""Extends vLLM's scheduler so that KV of other weights has other hashes. This runs in the engine's process.

A block's hash covers its tokens and its caller's salt, but not the model. That is enough for a cache that is
emptied with each update, and not for one that a peer has filled, or that a connector keeps.
"""

import json
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import Any

from dpmesh.replica._engines.vllm.continuing.resuming import Scheduler
from dpmesh.replica._engines.vllm.kv.layout import offloading_of
from dpmesh.replica._engines.vllm.kv.messages import KvOrder

_OWN_SALT = "dpmesh_own_salt"  # the attribute of a Request that keeps its caller's


def _without_adapter(hasher: Callable[[Any], Any], request: Any) -> Any:
    """vLLM would hash the name and the path of this replica's private copy, which no peer has."""
    adapter, request.lora_request = request.lora_request, None
    try:
        return hasher(request)
    finally:
        request.lora_request = adapter


class SaltsHashes(Scheduler):
    """An addition to vLLM's scheduler, which adds the weights and the adapter to each request's salt."""

    _weights_salt = ""

    def salt_hashes(self, salt: str) -> None:
        """No request may hold blocks. Those that wait get new hashes too."""
        self._weights_salt = salt
        for request in self.requests.values():
            self._rehash(request)
        if offloading := offloading_of(self.connector):
            for status in offloading._req_status.values():
                for group in status.group_states:
                    group.offload_keys.clear()

    def add_request(self, request: Any) -> None:
        if self._weights_salt:
            self._rehash(request)
        super().add_request(request)

    def _rehash(self, request: Any) -> None:
        adapter_version = KvOrder.of(request).adapter_version
        if not hasattr(request, _OWN_SALT):
            setattr(request, _OWN_SALT, request.cache_salt)
            if adapter_version:
                request._block_hasher = partial(_without_adapter, request._block_hasher)
        parts = self._weights_salt, adapter_version, getattr(request, _OWN_SALT) or ""
        request.cache_salt = sha256(json.dumps(parts).encode()).hexdigest()
        request.block_hashes.clear()
        request.update_block_hashes()
