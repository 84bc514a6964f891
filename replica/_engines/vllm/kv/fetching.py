"""Extends vLLM's scheduler to fetch a prompt's KV as its lease plans. This runs in the engine's process."""

import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dpmesh.replica._engines.vllm.continuing.resuming import Scheduler
from dpmesh.replica._engines.vllm.kv.layout import offloading_of
from dpmesh.replica._engines.vllm.kv.messages import KvOrder

_log = logging.getLogger("vllm.dpmesh")  # which vLLM has set up in this process
SHARES_KEY = "dpmesh_shares"  # in the connector's extra config, if dpmesh wrote it
ANSWER_LIMIT_S = 2.0  # for a peer to say what it has, and again for that to begin to arrive
_SLOWEST_BYTES_PER_S = 1e9  # below which computing is quicker for nearly any model


@dataclass(slots=True)
class _Wait:
    """One request's wait for KV, until it is first scheduled."""

    host_tokens: int = 0
    peer_tokens: int = 0
    waited_s: float = 0.0
    since: float = 0.0  # zero while it waits for nothing, or only for room on the GPU
    gives_up_at: float = 0.0  # on blocks that are on their way to host memory

    def begin(self) -> None:
        self.since = self.since or time.monotonic()

    def end(self) -> None:
        if self.since:
            self.waited_s, self.since = self.waited_s + time.monotonic() - self.since, 0.0


class FetchesKv(Scheduler):
    """An addition to vLLM's scheduler, for an engine with a KV connector. It needs `FollowsBlocks`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fetches: dict[str, _Wait] = {}
        self._shares = self.vllm_config.kv_transfer_config.get_from_extra_config(SHARES_KEY, False)
        self._offloader = offloading_of(self.connector)
        if self._offloader:
            self._match: Callable[[Any, int], Any] = self.connector.get_num_new_matched_tokens
            self._allocated: Callable[[Any, Any, int], None] = self.connector.update_state_after_alloc
            self.connector.get_num_new_matched_tokens = self._match_in_time
            self.connector.update_state_after_alloc = self._note_load

    def add_request(self, request: Any) -> None:
        order = KvOrder.of(request)
        if self._shares:
            request.kv_transfer_params = None  # only a lease names a peer
        if order.peer_address:
            host, _, port = order.peer_address.rpartition(":")
            source = {"kv_request_id": secrets.token_hex(8), "remote_host": host, "remote_port": port}
            request.kv_transfer_params = {"remote_kv_source": source}
        elif order.skip_host and self._offloader:  # a peer's blocks can only come through host memory
            request.kv_transfer_params = {**(request.kv_transfer_params or {}), "max_load_tokens": 0}
        if self._offloader:
            self._fetches[request.request_id] = _Wait()
        super().add_request(request)

    def _match_in_time(self, request: Any, gpu_tokens: int) -> Any:
        """The connector answers None for as long as the request should wait."""
        tokens, is_async = self._match(request, gpu_tokens)
        if not (fetch := self._fetches.get(request.request_id)):
            return tokens, is_async
        if tokens is None and self._is_stuck(request, gpu_tokens, fetch):
            _log.warning("KV from a peer has not come in time, and is computed instead")
            self._offloader._req_status[request.request_id].max_load_tokens = 0
            tokens, is_async = self._match(request, gpu_tokens)
        fetch.begin() if tokens is None else fetch.end()
        return tokens, is_async

    def _is_stuck(self, request: Any, gpu_tokens: int, fetch: _Wait) -> bool:
        """vLLM itself would wait 10 s, whatever the size. The pull may be another request's."""
        manager, config = self._offloader.manager, self._offloader.config
        if not (self._shares and hasattr(manager, "primary_tier")):
            return False
        if fetch.gives_up_at and time.monotonic() < fetch.gives_up_at:
            return False
        status = self._offloader._req_status[request.request_id]
        keys = {key for group in status.group_states for key in group.offload_keys}
        jobs = [each.transfer_job for each in manager._jobs.values()]
        if all(keys.isdisjoint(job.keys) for job in jobs if job.is_promotion):
            return False
        if not fetch.gives_up_at:
            size = (request.num_tokens - gpu_tokens) * config.kv_bytes_per_token * config.num_workers
            fetch.gives_up_at = time.monotonic() + ANSWER_LIMIT_S + size / _SLOWEST_BYTES_PER_S
        return time.monotonic() > fetch.gives_up_at

    def _note_load(self, request: Any, blocks: Any, tokens: int) -> None:
        self._allocated(request, blocks, tokens)
        if tokens and (fetch := self._fetches.get(request.request_id)):
            fetch.begin()
            if KvOrder.of(request).peer_address:
                self._credit_siblings_pulls(request)
            fetch.peer_tokens = self.connector.get_external_cache_hit_sources(request, tokens).get("p2p", 0)
            fetch.host_tokens = tokens - fetch.peer_tokens

    def _credit_siblings_pulls(self, request: Any) -> None:
        """One sequence of a prompt may pull its blocks, and another load them and take them for its own."""
        sources, prompt = self._offloader.manager._request_load_sources, KvOrder.of(request).engine_id
        for other in self._fetches.keys() & sources.keys():
            if KvOrder.of(self.requests[other]).engine_id == prompt:
                sources[request.request_id] = sources.get(request.request_id, {}) | sources[other]

    def _update_from_kv_xfer_finished(self, output: Any) -> None:
        for request_id in self._fetches.keys() & (output.finished_recving or ()):
            (fetch := self._fetches[request_id]).end()
            if request_id in self.failed_recving_kv_req_ids:
                fetch.host_tokens = fetch.peer_tokens = 0
        super()._update_from_kv_xfer_finished(output)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        plan = super().schedule(*args, **kwargs)
        for new in plan.scheduled_new_reqs:
            if (fetch := self._fetches.pop(new.req_id, None)) and (fetch.since or fetch.waited_s):
                fetch.end()
                engine_id = KvOrder.of(self.requests[new.req_id]).engine_id
                self.fetch_news.append((engine_id, fetch.host_tokens, fetch.peer_tokens, fetch.waited_s))
        return plan

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._fetches.pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> Any:
        """vLLM would fail on the blocks of a request that has loaded its KV and has yet to run."""
        for request in self.requests.values() if reset_running_requests and self._offloader else ():
            is_waiting = request.status.name in ("WAITING", "PREEMPTED", "WAITING_FOR_REMOTE_KVS")
            if is_waiting and request.num_computed_tokens and self._handle_blocked_waiting_request(request):
                self.kv_cache_manager.free(request)
                request.num_computed_tokens = 0
                if fetch := self._fetches.get(request.request_id):
                    fetch.host_tokens = fetch.peer_tokens = 0
        # The host memory of --kv-share is a part of the prefix cache.
        return super().reset_prefix_cache(reset_running_requests, reset_connector or self._shares)

    def reset_connector_cache(self) -> Any:
        is_reset = super().reset_connector_cache()
        for tier in getattr(self._offloader.manager, "secondary_tiers", ()) if self._shares else ():
            tier.end_reset()
        return is_reset
