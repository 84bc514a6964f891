"""Gives the engine core its orders about KV, and takes in its news. This runs in the front end."""

import logging
from collections.abc import Mapping
from typing import Any

from dpmesh.replica._engines.engine import NOTHING_FETCHED, Fetched, Work
from dpmesh.replica._engines.fingerprint import fingerprint
from dpmesh.replica._engines.holdings import MAX_HOLDINGS, Extent
from dpmesh.replica._engines.vllm.kv.messages import CORE_CALL, CacheFacts, KvNews, KvOrder
from dpmesh.v1.fleet_pb2 import Capacity

_log = logging.getLogger(__name__)
_MAX_CHANGES = 4 * MAX_HOLDINGS  # nobody takes them while there is no scheduler


class CoreCache:
    """The front end's side of the scheduler's additions in this folder. Without those it does nothing."""

    def __init__(self, llm: Any, weights: int, *, is_extended: bool, kv_address: str) -> None:
        self._core, self._weights, self._kv_address = llm.engine_core, weights, kv_address
        self._is_extended = is_extended
        self._has_connector = is_extended and bool(llm.vllm_config.kv_transfer_config)
        self._kv_format = 0
        self._changes: dict[int, Extent] = {}
        self._orders: dict[str, KvOrder] = {}  # these two are by the id that vLLM was given for a prompt
        self._fetched: dict[str, Fetched] = {}
        self.is_followed = False
        get_output = self._core.get_output_async

        async def get_output_and_news() -> Any:
            """So the news of a step comes before any of its tokens."""
            output = await get_output()
            if news := KvNews.taken_from(output.scheduler_stats):
                self._hear(news)
            return output

        self._core.get_output_async = get_output_and_news

    async def open(self, capacity: Capacity, cores: int) -> None:
        """Call it before the first request. It fills in the capacity."""
        if not self._is_extended:
            return
        facts = CacheFacts(*await self._call("cache_facts"))
        self.is_followed = facts.is_followed and cores == 1  # or a prompt may reach a core that lacks it
        if self.is_followed:
            _log.info("following the engine's KV events, with %d tokens in host memory", facts.host_tokens)
        self._kv_format = capacity.kv_format = facts.kv_format
        capacity.host_kv_tokens, capacity.kv_address = cores * facts.host_tokens, self._kv_address
        if self._kv_address:
            await self.take_version(0, 0)

    async def take_version(self, version: int, identity: int) -> None:
        """Call it while the engine is paused, and has just been reset. `identity` is that of the files."""
        if self._has_connector:
            salt = fingerprint(self._weights, self._kv_format, version, identity)
            await self._call("salt_hashes", f"{salt:x}")

    def expect(self, engine_id: str, work: Work, holding_id: int, adapter_version: int) -> None:
        fetch = work.fetch
        self._orders[engine_id] = KvOrder(
            engine_id,
            holding_id if self.is_followed else 0,
            fetch.peer_address if fetch and self._kv_address not in ("", fetch.peer_address) else "",
            bool(fetch and fetch.skip_host),
            adapter_version,
        )

    def put_order(self, request: Any) -> None:
        """For each sequence, as it leaves for the core."""
        if self._is_extended:
            self._orders.get(request.external_req_id, KvOrder()).put_in(request)

    def fetched(self, engine_id: str, cached_tokens: int) -> Fetched:
        """vLLM computes the last token again if it has loaded them all."""
        host_tokens, peer_tokens, fetch_s = self._fetched.get(engine_id, NOTHING_FETCHED)
        peer_tokens = min(peer_tokens, cached_tokens)
        return Fetched(min(host_tokens, cached_tokens - peer_tokens), peer_tokens, fetch_s)

    def forget(self, engine_id: str) -> None:
        self._orders.pop(engine_id, None)
        self._fetched.pop(engine_id, None)

    def take_holdings(self) -> Mapping[int, Extent]:
        changes, self._changes = self._changes, {}
        return changes

    def _hear(self, news: KvNews) -> None:
        for holding_id, *tokens in news.holdings:
            # The oldest are kept, since they end holdings that have been reported.
            if len(self._changes) < _MAX_CHANGES or holding_id in self._changes:
                self._changes[holding_id] = Extent(*tokens)
        for engine_id, host_tokens, peer_tokens, fetch_s in news.fetches:
            if engine_id in self._orders:
                self._fetched.setdefault(engine_id, Fetched(host_tokens, peer_tokens, fetch_s))

    async def _call(self, method: str, *args: object) -> Any:
        return await self._core.call_utility_async(CORE_CALL, method, args)
