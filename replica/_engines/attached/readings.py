"""Reads a server's load, and the size of its KV cache, from its Prometheus metrics."""

import math
from collections import defaultdict
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

_FIELDS = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:iteration_tokens_total_count": "steps",
    "vllm:time_to_first_token_seconds_count": "first_tokens",
    "vllm:prompt_tokens_total": "prompt_tokens",
    "vllm:prompt_tokens_cached_total": "cached_tokens",
    "vllm:generation_tokens_total": "decoded_tokens",
}
_KV_USAGE, _CACHE = "vllm:kv_cache_usage_perc", "vllm:cache_config_info"
_WANTED = tuple(f"{name}{then}" for name in (*_FIELDS, _KV_USAGE, _CACHE) for then in "{ ")
_MAX_COUNT = 2**53
_MAX_SEQUENCES = _MAX_BLOCKS = 2**30


@dataclass(frozen=True)
class ServerReading:
    """What one scrape says, summed over the server's engines. The counters run from the server's start."""

    running: int = 0
    waiting: int = 0
    steps: int = 0  # of one engine, and only those that gave some request a token
    first_tokens: int = 0  # sequences that have had one
    prompt_tokens: int = 0  # of those sequences, with the cached ones
    cached_tokens: int = 0
    decoded_tokens: int = 0
    kv_usage: float = 0.0
    engines: int = 1
    total_blocks: int = 0
    kv_tokens: int = 0


def read_metrics(text: str) -> ServerReading:
    """Raises ValueError, with the cause, if these are not a vLLM server's."""
    # The parser would take 20 ms for the whole page, which is read several times a second.
    wanted = "\n".join(line for line in text.splitlines() if line.startswith(_WANTED))
    samples = defaultdict[str, list[Sample]](list)
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            if not (math.isfinite(sample.value) and 0 <= sample.value < _MAX_COUNT):
                raise ValueError(f"{sample.name} is {sample.value}")
            samples[sample.name].append(sample)
    if not (engines := len(samples["vllm:num_requests_running"])):
        raise ValueError("it has no vllm:num_requests_running, as under --disable-log-stats")
    sums = {field: int(sum(sample.value for sample in samples[name])) for name, field in _FIELDS.items()}
    sums["steps"] //= engines
    cache = samples[_CACHE][0].labels if samples[_CACHE] else {}
    blocks, block_tokens, engine_tokens = (
        int(value) if (value := cache.get(name, "")).isdecimal() else 0
        for name in ("num_gpu_blocks", "block_size", "kv_cache_size_tokens")
    )
    blocks = max(0, blocks - engines)  # each engine keeps one block as padding
    kv_tokens = blocks and (engines * engine_tokens or blocks * block_tokens)
    if sums["running"] + sums["waiting"] > _MAX_SEQUENCES or blocks > _MAX_BLOCKS or kv_tokens > _MAX_COUNT:
        raise ValueError("its counts of sequences or KV blocks are beyond belief")
    kv_usage = min(1.0, sum(sample.value for sample in samples[_KV_USAGE]) / engines)
    return ServerReading(**sums, kv_usage=kv_usage, engines=engines, total_blocks=blocks, kv_tokens=kv_tokens)
