"""Tells the scheduler what the engine has cached, and tells a new scheduler all of it again."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

from dpmesh._limits import MAX_PREFIX_HASHES
from dpmesh.replica._engines.holdings import GONE, Extent
from dpmesh.v1.lease_pb2 import Demand
from dpmesh.v1.scheduler_pb2 import HeartbeatRequest

DESCRIBED_PER_HEARTBEAT = 128  # so that a large fleet does not swamp a scheduler that has just started
_MAX_CLOSED = 2048  # requests since the last heartbeat, which is long ago if there is no scheduler


@dataclass(slots=True)
class _Description:
    """What a scheduler must be told of a prompt, since it may not have placed the request."""

    demand: bytes  # serialized, which is smaller, and keeps no frame alive
    told_on: int = -1  # the stream on which it was last sent
    tokens: int = 0
    extent: Extent = GONE


class HoldingReports:
    """Keeps the caller's hashes for each of the engine's holdings."""

    def __init__(self) -> None:
        self._held: dict[int, _Description] = {}
        self._open: dict[int, _Description] = {}
        # The engine's news of a request may come just after its end, so these wait for two heartbeats.
        self._closed: dict[int, _Description] = {}
        self._closed_before: dict[int, _Description] = {}
        self._undescribed: dict[int, None] = {}
        self._stream = self._reported_stream = 0

    def begin_stream(self) -> None:
        """Anything sent on the last one may have been lost."""
        self._stream += 1
        self._undescribed = dict.fromkeys(self._held)

    def expect(self, lease_id: int, demand: Demand) -> int:
        """Returns the request's `Work.holding_id`. A stub gives its hashes only to the scheduler."""
        hashed = 0 < len(demand.prefix_hashes) <= MAX_PREFIX_HASHES >= len(demand.prefix_ends)
        if holding_id := lease_id or (secrets.randbits(64) if hashed else 0):
            self._open[holding_id] = _Description(demand.SerializeToString() if hashed else b"")
        return holding_id

    def computed(self, holding_id: int, prompt_tokens: int) -> None:
        if prompt := self._open.get(holding_id):
            prompt.tokens = prompt.tokens or prompt_tokens

    def close(self, holding_id: int) -> None:
        if (prompt := self._open.pop(holding_id, None)) and len(self._closed) < _MAX_CLOSED:
            self._closed[holding_id] = prompt

    def write(self, changes: Mapping[int, Extent], heartbeat: HeartbeatRequest) -> bool:
        """Returns whether there is more to tell."""
        heartbeat.holdings_afresh, self._reported_stream = self._reported_stream != self._stream, self._stream
        known = self._held, self._open, self._closed, self._closed_before
        self._closed, self._closed_before = {}, self._closed
        for key, extent in changes.items():
            if not (prompt := next((each[key] for each in known if key in each), None)):
                continue
            prompt.extent = extent
            if is_known := prompt.told_on == self._stream or not prompt.demand:
                heartbeat.holdings.add(id=key, gpu_tokens=extent.gpu_tokens, host_tokens=extent.host_tokens)
            if extent == GONE:
                self._held.pop(key, None)
                self._undescribed.pop(key, None)
                prompt.told_on = -1
            else:
                self._held[key] = prompt
                if not is_known:
                    self._undescribed[key] = None
        for key in list(islice(self._undescribed, DESCRIBED_PER_HEARTBEAT)):
            del self._undescribed[key]
            prompt = self._held[key]
            prompt.told_on = self._stream
            holding = heartbeat.holdings.add(id=key, prompt_tokens=prompt.tokens, **prompt.extent._asdict())
            holding.demand.MergeFromString(prompt.demand)
        return bool(self._undescribed)
