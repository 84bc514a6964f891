"""Decides how a replica should get the part of a prompt that its GPU lacks: load, pull or compute it."""

from dataclasses import dataclass

from dpmesh._lifecycle import DRAINED, DRAINING, READY
from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._fleet.pool import Pool
from dpmesh.scheduler._request import LeasedRequest
from dpmesh.v1.lease_pb2 import Lease

_LEAST_TOKENS = 128  # fewer are not worth a pull, and say nothing of a speed
_IDLE_STEPS = 2  # for which an engine leaves a request waiting, however quick the transfer
# A transfer delays one request, and a prefill all on its replica. So where others run, it may be the slower.
_BUSY_FACTOR = 3.0
# A peer that gave nothing is left alone for so many times the wait, and twice as long after each failure.
_REST_FACTOR, _LONGEST_REST_S = 10, 600.0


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


def can_give(source: Endpoint | None, puller: Endpoint, now: float) -> bool:
    """KV never crosses weights or formats."""
    if not (source and source.kv_kind) or source.kv_kind != puller.kv_kind:
        return False
    return source.state in (READY, DRAINING, DRAINED) and now >= source.gives_from


def plan(pool: Pool, endpoint: Endpoint, gpu: int, host: int, peer: Endpoint | None, pulled: int) -> Fetch:
    """`gpu`, `host` and `pulled` are the leading tokens that its own two tiers and the peer have."""
    fetch, load = Fetch(), endpoint.load
    idle_s, factor = _IDLE_STEPS * load.pace_s, _BUSY_FACTOR if load.sequences else 1
    if host > gpu:
        saved_s = load.speed.prefill_s(gpu, host)
        load_s = pool.host_speed.transfer_s(host - gpu, saved_s)
        if host - gpu >= _LEAST_TOKENS and load_s > factor * saved_s:
            return Fetch(skips_host=True)  # what is pulled passes through host memory too
        fetch.host_tokens, fetch.fetch_s = host - gpu, idle_s + load_s
    if peer and pulled >= (own := max(gpu, host)) + _LEAST_TOKENS:
        saved_s = load.speed.prefill_s(own, pulled)
        pull_s = pool.peer_speed.transfer_s(pulled - own, saved_s)
        if idle_s + pull_s <= factor * saved_s:
            fetch.peer, fetch.peer_tokens = peer, pulled - own
            fetch.fetch_s = (fetch.fetch_s or idle_s) + pull_s
        else:
            fetch.skips_peer = pull_s > factor * saved_s
    return fetch


def commit(fetch: Fetch, pool: Pool, leased: LeasedRequest, lease: Lease) -> None:
    """Puts the plan of the chosen replica into its lease."""
    if fetch.skips_host or fetch.host_tokens >= _LEAST_TOKENS:
        pool.host_speed.note_choice(taken=not fetch.skips_host)
    if fetch.skips_peer or fetch.peer:
        pool.peer_speed.note_choice(taken=not fetch.skips_peer)
    if fetch.skips_host:
        lease.fetch.skip_host = True
    if peer := fetch.peer:
        leased.peer_id, order = peer.id, lease.fetch
        order.peer_id, order.peer_tokens = peer.id, leased.cached_tokens
        order.peer_address, order.peer_ticket = peer.info.capacity.kv_address, peer.info.kv_ticket


def learn(pool: Pool, endpoint: Endpoint, leased: LeasedRequest, now: float) -> None:
    """Takes in how long a request that has its first token waited for its KV."""
    host_tokens, peer_tokens, fetch_s = leased.fetched
    if not 0 < fetch_s < 1e6:
        return
    moving_s = max(fetch_s / 4, fetch_s - _IDLE_STEPS * endpoint.load.pace_s)
    if peer := pool.endpoints.get(leased.peer_id):
        pull_s = max(0, moving_s - host_tokens * pool.host_speed.token_s)
        has_it_anyway = (leased.found_tokens or 0) > leased.cached_tokens - _LEAST_TOKENS  # by another's pull
        if peer_tokens:
            peer.failed_pulls = 0
            pool.peer_speed.observe(peer_tokens, pull_s)
        elif not has_it_anyway and now >= peer.gives_from:  # one bad peer says nothing of the others
            peer.gives_from = now + min(_LONGEST_REST_S, _REST_FACTOR * pull_s * 2**peer.failed_pulls)
            peer.failed_pulls = min(peer.failed_pulls + 1, 16)
    elif host_tokens >= _LEAST_TOKENS and not leased.peer_id:
        pool.host_speed.observe(host_tokens, moving_s)
