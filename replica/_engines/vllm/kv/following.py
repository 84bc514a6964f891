"""Extends vLLM's scheduler to feed `Holdings` from its KV events. This runs in the engine's process."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from time import time
from typing import Any

from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.engine.core import EngineCore

from dpmesh.replica._engines.holdings import Holdings, Tier
from dpmesh.replica._engines.vllm.continuing.resuming import Scheduler
from dpmesh.replica._engines.vllm.kv.layout import host_tokens, kv_format, offloading_of
from dpmesh.replica._engines.vllm.kv.messages import CORE_CALL, CacheFacts, KvNews, KvOrder

# With these, a prompt hits for as long as its leading blocks are cached.
_WHOLE_PREFIX_KINDS = ("full_attention", "mla_attention")


def _call_scheduler(core: Any, method: str, args: Sequence[Any]) -> Any:
    """The front end can call only the core, and only the core can send stats between steps."""
    scheduler = core.scheduler
    scheduler.send_stats = lambda: core.output_queue.put_nowait(
        (0, EngineCoreOutputs(scheduler_stats=scheduler.make_stats()))
    )
    return getattr(scheduler, method)(*args)


def _keys(hashes: Iterable[bytes]) -> Sequence[int]:
    """The low 64 bits of each, which are all that an event has by default."""
    return array("Q", [int.from_bytes(each[-8:]) for each in hashes])


class FollowsBlocks(Scheduler):
    """An addition to vLLM's scheduler, which puts a `KvNews` in the stats."""

    send_stats: Callable[[], None] | None = None

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        own = vllm_config.kv_events_config
        is_published = bool(own and own.enable_kv_cache_events)
        may_follow = vllm_config.cache_config.enable_prefix_caching
        if may_follow and not is_published:
            vllm_config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        super().__init__(*args, vllm_config=vllm_config, **kwargs)
        setattr(EngineCore, CORE_CALL, _call_scheduler)

        kinds = [kind for kind, _ in getattr(self.kv_cache_manager, "kv_cache_event_metadata", ())]
        self._is_followed = may_follow and len(kinds) == 1 and kinds[0] in _WHOLE_PREFIX_KINDS
        self._holdings = Holdings()
        self._gpu_copies = Counter[int]()  # two sequences may each compute the same block
        self._unfollowed: dict[Any, int] = {}  # each request that has begun to prefill, and its length then
        self._key_tokens = self.block_size
        self.fetch_news: list[tuple[str, int, int, float]] = []
        self._offloading = offloading_of(self.connector)
        if not self._is_followed:
            self.kv_cache_manager.block_pool.enable_kv_cache_events = is_published
            return
        if self._offloading:
            self._key_tokens = self._offloading.config.kv_group_configs[0].tokens_per_chunk
        publish = self.kv_event_publisher.publish

        def read_and_publish(batch: Any) -> None:
            self._read(batch.events)
            publish(batch)

        self.kv_event_publisher.publish = read_and_publish

    def cache_facts(self) -> tuple[Any, ...]:
        in_host_memory = host_tokens(self._offloading) if self._offloading else 0
        return tuple(CacheFacts(self._is_followed, in_host_memory, kv_format(self)))

    def add_request(self, request: Any) -> None:
        KvOrder.of(request)
        request.kv_cache_report_mode = "incremental"  # or each hit would look like another copy
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        plan = super().schedule(*args, **kwargs)
        for new in plan.scheduled_new_reqs if self._is_followed else ():
            if KvOrder.of(request := self.requests[new.req_id]).holding_id:
                self._unfollowed.setdefault(request, request.num_tokens)
        return plan

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._unfollowed.pop(request, None)
        is_computed = request.num_computed_tokens >= request.num_prompt_tokens
        if is_computed and self._is_followed and KvOrder.of(request).holding_id:
            self._follow(request)
        return super()._free_request(request, *args, **kwargs)

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None:
            for request in [each for each, length in self._unfollowed.items() if each.num_tokens > length]:
                del self._unfollowed[request]
                self._follow(request)
            changes = [(key, *extent) for key, extent in self._holdings.take_changes().items()]
            fetches, self.fetch_news = self.fetch_news, []
            KvNews(changes, fetches).put_in(stats)
        return stats

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> Any:
        """An idle engine takes no step, and so would keep the news to itself."""
        try:
            return super().reset_prefix_cache(*args, **kwargs)
        finally:
            if self._is_followed and self.send_stats:
                self._publish(self.kv_cache_manager.take_events())
                self.send_stats()

    def reset_connector_cache(self) -> Any:
        """vLLM has no event for this, and would later publish those from before it."""
        if self._is_followed and self._offloading:
            self._publish(list(self.connector.take_events()))
            self._holdings.cleared([Tier.HOST])
        return super().reset_connector_cache()

    def _publish(self, events: list[Any]) -> None:
        if events:
            self.kv_event_publisher.publish(KVEventBatch(ts=time(), events=events))

    def _follow(self, request: Any) -> None:
        tokens, stride = self._key_tokens, self._key_tokens // self.hash_block_size
        keys = _keys(request.block_hashes[stride - 1 :: stride])
        ends = range(tokens, tokens * len(keys) + 1, tokens)
        self._holdings.follow(KvOrder.of(request).holding_id, keys, ends)

    def _read(self, events: Iterable[Any]) -> None:
        holdings, copies = self._holdings, self._gpu_copies
        for event in events:
            if not (is_stored := isinstance(event, BlockStored)) and not isinstance(event, BlockRemoved):
                holdings.cleared([Tier.GPU])
                copies.clear()
                continue
            keys = event.block_hashes
            if keys and isinstance(keys[0], bytes):
                keys = _keys(keys)
            if event.medium == "CPU" and self._offloading:
                (holdings.stored if is_stored else holdings.removed)(Tier.HOST, keys)
            elif event.medium == "GPU" and is_stored:
                copies.update(keys)
                holdings.stored(Tier.GPU, keys)
            elif event.medium == "GPU":
                for key in keys:
                    if (left := copies.pop(key, 1) - 1) > 0:
                        copies[key] = left
                    else:
                        holdings.removed(Tier.GPU, (key,))
