"""Changes when vLLM's peer tier waits, and where it listens. This runs in the engine's process."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.nixl_utils import NixlWrapper
from vllm.v1.kv_offload.base import LookupResult
from vllm.v1.kv_offload.tiering.p2p.manager import P2PSourceInfo
from vllm.v1.kv_offload.tiering.p2p.session.protocol import TYPE_KEY, DisconnectMsg

from dpmesh.replica._engines.vllm.kv.fetching import ANSWER_LIMIT_S
from dpmesh.replica._engines.vllm.kv.quarantine import QuarantiningTier

_DEVICES_VARIABLE = "UCX_NET_DEVICES"
_NAP_US = 10_000  # traffic ends it early


@contextmanager
def _napping_agent() -> Iterator[None]:
    """NIXL's Python API gives its progress thread no time to sleep, so each replica would spin on a core."""
    bindings = sys.modules[NixlWrapper.__module__].nixlBind
    agent = bindings.nixlAgent

    def napping(name: str, config: Any) -> Any:
        config.pthrDelay = _NAP_US
        return agent(name, config)

    bindings.nixlAgent = napping
    try:
        yield
    finally:
        bindings.nixlAgent = agent


@dataclass(slots=True)
class _Asked:
    """When a request first asked its peer."""

    at: float = field(default_factory=time.monotonic)


class PeerTier(QuarantiningTier):
    """vLLM's own misses until it has shaken hands with a peer, and then waits 8 s for a frozen one."""

    def __init__(self, *args: Any, devices: str, **kwargs: Any) -> None:
        """UCX would listen on every interface. A user's own list of `devices` stands."""
        os.environ.setdefault(_DEVICES_VARIABLE, devices)
        with _napping_agent():
            super().__init__(*args, **kwargs | {"tier_type": "p2p"})  # its label in vLLM's metrics

    def lookup(self, key: Any, req_context: Any) -> Any:
        source = req_context.get_state(P2PSourceInfo)
        session = source and self._sessions.get(source.peer_id)
        if not session or source.kv_request_id in self._failed_req_ids:
            return LookupResult.MISS
        if (is_there := session.register_lookup(source.kv_request_id, key)) is not None:
            return LookupResult.HIT if is_there else LookupResult.MISS
        if not (asked := req_context.get_state(_Asked)):
            # Only the first requests wait for a peer that never shakes hands.
            req_context.set_state(asked := _Asked() if session.ready else _Asked(session._connected_at))
        if time.monotonic() < asked.at + ANSWER_LIMIT_S:
            return LookupResult.RETRY
        self._failed_req_ids.add(source.kv_request_id)
        return LookupResult.MISS

    def get_finished_jobs(self) -> Any:
        """vLLM polls this between steps, so a question need not wait a step for the handshake."""
        finished = super().get_finished_jobs()
        for session in self._sessions.values():
            session.flush_pending_lookups()
        return finished

    def _accept_new_peers(self, new_connections: Any) -> None:
        """vLLM takes a late goodbye for a new peer, and the two may then refuse each other without end."""
        for connection in new_connections:
            if all(isinstance(m, dict) and m.get(TYPE_KEY) == DisconnectMsg.TYPE for m in connection._inbox):
                connection.close()
        super()._accept_new_peers([connection for connection in new_connections if connection.alive])
