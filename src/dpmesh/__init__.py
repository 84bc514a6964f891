"""Data-parallel serving for vLLM.

The public API is the names below and the `dpmesh.v1` package. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dpmesh._errors import MeshError
    from dpmesh.client._client import Client, connect

__all__ = ["Client", "MeshError", "connect"]

# Imported on first use, so that the stubs and `dpctl` do not pay for the client.
_HOMES = {"Client": "client._client", "MeshError": "_errors", "connect": "client._client"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'dpmesh' has no attribute {name!r}")
        return getattr(import_module(f"dpmesh.{_HOMES[name]}"), name)
