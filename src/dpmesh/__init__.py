"""Data-parallel serving for vLLM.

The public API is the names below and the `dpmesh.v1` package. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dpmesh._errors import MeshError
    from dpmesh._net.credentials import Tls
    from dpmesh.client._client import Client, connect
    from dpmesh.client._offline.llm import LLM
    from dpmesh.client._offline.params import BeamSearchParams, PoolingParams, SamplingParams
    from dpmesh.client._offline.results import (
        BeamSearchOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingRequestOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringRequestOutput,
    )

__all__ = [
    "LLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "ClassificationRequestOutput",
    "Client",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "MeshError",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "ScoringRequestOutput",
    "Tls",
    "connect",
]

# Imported on first use, so that the stubs and `dpctl` do not pay for the client.
_HOMES = {
    "LLM": "client._offline.llm",
    "BeamSearchOutput": "client._offline.results",
    "BeamSearchParams": "client._offline.params",
    "ClassificationRequestOutput": "client._offline.results",
    "Client": "client._client",
    "CompletionOutput": "client._offline.results",
    "EmbeddingRequestOutput": "client._offline.results",
    "MeshError": "_errors",
    "PoolingParams": "client._offline.params",
    "PoolingRequestOutput": "client._offline.results",
    "RequestOutput": "client._offline.results",
    "SamplingParams": "client._offline.params",
    "ScoringRequestOutput": "client._offline.results",
    "Tls": "_net.credentials",
    "connect": "client._client",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'dpmesh' has no attribute {name!r}")
        return getattr(import_module(f"dpmesh.{_HOMES[name]}"), name)
