"""Decides how a replica should get the part of a prompt that its GPU lacks: load, pull or compute it."""

from dataclasses import dataclass

from dpmesh._lifecycle import DRAINED, DRAINING, READY
from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._fleet.pool import Pool
from dpmesh.scheduler._latency.transfer import TransferSpeed
from dpmesh.scheduler._request import LeasedRequest
from dpmesh.v1.lease_pb2 import Lease

_LEAST_TOKENS = 128  # fewer are not worth a pull, and say nothing of a speed
_IDLE_STEPS = 2  # for which an engine leaves a request waiting, however quick the transfer
# A transfer delays one request, and a prefill all on its replica. So where others run, it may be the slower.
_BUSY_FACTOR = 3.0


@dataclass(slots=True, eq=False)
class Fetch:
    """The plan for one request on one replica."""

    host_tokens: int = 0
    peer_tokens: int = 0
    fetch_s: float = 0.0
    peer: Endpoint | None = None
    skips_host: bool = False  # though it has more than the GPU
    skips_peer: bool = False

    @property
    def peer_id(self) -> str:
        return self.peer.id if self.peer else ""


NO_FETCH = Fetch()


def can_give(source: Endpoint | None, puller: Endpoint) -> bool:
    """KV never crosses weights or formats."""
    is_alike = source is not None and source.kv_kind is not None and source.kv_kind == puller.kv_kind
    return bool(source and is_alike and source.state in (READY, DRAINING, DRAINED))


def plan(pool: Pool, endpoint: Endpoint, gpu: int, host: int, peer: Endpoint | None, pulled: int) -> Fetch:
    """`gpu`, `host` and `pulled` are the leading tokens that its own two tiers and the peer have."""
    fetch, idle_s = Fetch(), _IDLE_STEPS * endpoint.load.pace_s
    if host > gpu:
        if host - gpu < _LEAST_TOKENS or _pays(pool.host_speed, endpoint, gpu, host, 0):
            fetch.host_tokens, fetch.fetch_s = host - gpu, idle_s + (host - gpu) * pool.host_speed.token_s
        else:  # what is pulled passes through host memory too
            fetch.skips_host = True
            return fetch
    if peer and pulled >= (own := max(gpu, host)) + _LEAST_TOKENS:
        if _pays(pool.peer_speed, endpoint, own, pulled, idle_s):
            fetch.peer, fetch.peer_tokens = peer, pulled - own
            fetch.fetch_s = (fetch.fetch_s or idle_s) + fetch.peer_tokens * pool.peer_speed.token_s
        else:
            fetch.skips_peer = not _pays(pool.peer_speed, endpoint, own, pulled, 0)
    return fetch


def _pays(speed: TransferSpeed, endpoint: Endpoint, start: int, end: int, idle_s: float) -> bool:
    load = endpoint.load
    worth_s = load.speed.prefill_s(start, end) * (_BUSY_FACTOR if load.sequences else 1)
    return idle_s + (0 if speed.is_due_a_trial else (end - start) * speed.token_s) < worth_s


def commit(fetch: Fetch, pool: Pool, leased: LeasedRequest, lease: Lease) -> None:
    """Puts the plan of the chosen replica into its lease."""
    if fetch.skips_host or fetch.host_tokens >= _LEAST_TOKENS:
        pool.host_speed.note_choice(taken=not fetch.skips_host)
    if fetch.skips_peer or fetch.peer:
        pool.peer_speed.note_choice(taken=not fetch.skips_peer)
    if fetch.skips_host:
        lease.fetch.skip_host = True
    if peer := fetch.peer:
        leased.pulls, order = True, lease.fetch
        order.peer_id, order.peer_tokens = peer.id, leased.cached_tokens
        order.peer_address, order.peer_ticket = peer.info.capacity.kv_address, peer.info.kv_ticket


def learn(pool: Pool, endpoint: Endpoint, leased: LeasedRequest) -> None:
    """Takes in how long a request that has its first token waited for its KV."""
    host_tokens, peer_tokens, fetch_s = leased.fetched
    moving_s = max(fetch_s / 4, fetch_s - _IDLE_STEPS * endpoint.load.pace_s)
    if leased.pulls:
        pool.peer_speed.observe(peer_tokens, max(0, moving_s - host_tokens * pool.host_speed.token_s))
    elif host_tokens >= _LEAST_TOKENS:
        pool.host_speed.observe(host_tokens, moving_s)
