"""Reads from vLLM's scheduler how its KV is laid out, and how much of it host memory holds."""

from typing import Any

import vllm
from vllm.platforms import current_platform
from vllm.v1.core import kv_cache_utils

from dpmesh.replica._engines.fingerprint import fingerprint


def offloading_of(connector: Any) -> Any:
    """The scheduler's half of vLLM's offloading connector, if that is this connector or a part of it."""
    for part in getattr(connector, "_connectors", [connector]):
        if hasattr(half := getattr(part, "connector_scheduler", None), "_req_status"):
            return half
    return None


def host_tokens(offloading: Any) -> int:
    """Each group of layers has chunks of its own. A window's layers are counted as if they kept them all."""
    manager, groups = offloading.manager, offloading.config.kv_group_configs
    chunks = getattr(getattr(manager, "primary_tier", manager), "_num_chunks", 0)
    return round(chunks / sum(1 / group.tokens_per_chunk for group in groups))


def kv_format(scheduler: Any) -> int:
    """Covers all but the weights that decides a block's hash, or the meaning of its bytes."""
    config = scheduler.vllm_config
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    draft = config.speculative_config
    return fingerprint(
        vllm.__version__,
        (current_platform.device_name, current_platform.get_device_capability()),  # which choose the kernels
        config.attention_config.backend,
        model.model,  # vLLM refuses a peer that has the same weights under another name
        (model.dtype, model.max_model_len),  # some models scale their positions by the length
        (cache.cache_dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype),
        getattr(cache, "kv_cache_dtype_skip_layers", None),
        getattr(cache, "kv_cache_layout", None),
        (scheduler.block_size, scheduler.hash_block_size),
        [group.layer_names for group in scheduler.kv_cache_config.kv_cache_groups],
        (cache.prefix_caching_hash_algo, getattr(kv_cache_utils, "NONE_HASH", b"").hex()),
        (parallel.tensor_parallel_size, parallel.pipeline_parallel_size),
        (parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size),
        parallel.cp_kv_cache_interleave_size,
        draft and (draft.method, draft.model, draft.revision),
    )
