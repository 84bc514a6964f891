"""A replica's dealings with those that share its KV: whom it pulls from, and how long it waits for them.

A lease passes through the caller's hands, so the peer that it names needs a ticket: an HMAC of the peer's
address, KV format and weights, under a key that comes from the mesh token.
"""

import asyncio
import hashlib
import hmac
import math
import time
from functools import lru_cache, partial
from typing import Any

from dpmesh.replica._serving.lifecycle import Lifecycle
from dpmesh.v1.fleet_pb2 import ReplicaInfo
from dpmesh.v1.lease_pb2 import KvFetch, Lease

LINGER_S = 5.0
_TICKET_BYTES = 16


@lru_cache(maxsize=1)
def _ticket_key(token: str) -> bytes:
    """Callers see tickets, so each guess at the token must be slow."""
    return hashlib.scrypt(token.encode(), salt=b"dpmesh kv ticket", n=1 << 14, r=8, p=1) if token else b""


class KvPeers:
    """Issues this replica's ticket, checks those of others, and notes when a stream leaves for one."""

    def __init__(self, info: ReplicaInfo, lifecycle: Lifecycle, token: str | None) -> None:
        self._info, self._lifecycle, self._token = info, lifecycle, token or ""
        self._last_left_at = -math.inf

    def issue_ticket(self) -> None:
        """Call it whenever the replica's info has changed."""
        if address := self._info.capacity.kv_address:
            self._info.kv_ticket = self._ticket(address)

    def fetch_of(self, lease: Lease) -> KvFetch | None:
        """The lease's plan, less any peer that is not of this mesh, or has other weights or other KV."""
        if not lease.HasField("fetch"):
            return None
        fetch, can_pull = lease.fetch, self._info.capacity.kv_address
        if can_pull and hmac.compare_digest(fetch.peer_ticket, self._ticket(fetch.peer_address)):
            return fetch
        return KvFetch(skip_host=fetch.skip_host)

    def _ticket(self, address: str) -> bytes:
        said = f"{self._info.capacity.kv_format} {self._info.weights} {address}"
        return hmac.digest(_ticket_key(self._token), said.encode(), "sha256")[:_TICKET_BYTES]

    def watch(self, call: asyncio.Task[Any], lease: Lease) -> None:
        """A client moves a stream by cancelling it, so a cancel in a hand-over or a drain counts."""
        if self._info.capacity.kv_address:
            call.add_done_callback(partial(self._ended, lease.hand_over))

    def _ended(self, is_hand_over: bool, call: asyncio.Task[Any]) -> None:
        if call.cancelled() and (is_hand_over or "drain" in self._lifecycle.held):
            self._last_left_at = time.monotonic()

    async def linger(self) -> None:
        """Gives the replicas that have just taken its streams the time to pull their KV."""
        await asyncio.sleep(0)  # the last call's `_ended` is yet to run
        await asyncio.sleep(max(0, self._last_left_at + LINGER_S - time.monotonic()))
