"""Keeps host memory out of use while a lost peer may still write to it. This runs in the engine's process.

A peer answers a pull by writing straight into this replica's memory. vLLM uses that memory again once it has
given up on the peer, so one that was only frozen would wake and overwrite the KV of other prompts.
"""

import time
from dataclasses import dataclass, field
from threading import Event
from typing import Any

from vllm.v1.kv_offload.tiering.p2p.manager import P2PSecondaryTierManager, P2PSourceInfo

_PROBE_INTERVAL_S = 1.0  # a connection that is lost sooner than this was refused
_LIMIT_S = 600.0  # for a host that is never heard of again


@dataclass
class _Pull:
    """The chunks of host memory that a peer was asked to fill."""

    session: Any
    chunk_ids: list[int]
    aborted: Event | None = None  # vLLM sets it when the peer agrees to stop, but also when it is lost
    released: Event = field(default_factory=Event)
    failed_at: float = 0.0
    probe: Any = None  # a later session with the same peer
    probed_at: float = 0.0


class QuarantiningTier(P2PSecondaryTierManager):
    """Frees a failed pull's memory only when its peer has answered since, or no longer runs."""

    def __init__(self, *args: Any, offloading_spec: Any, **kwargs: Any) -> None:
        super().__init__(*args, offloading_spec=offloading_spec, **kwargs)
        self._spec = offloading_spec
        self._pulls: dict[int, _Pull] = {}  # by job
        self._failed: list[_Pull] = []
        self._is_resetting = False

    def submit_load(self, job_metadata: Any) -> None:
        source = job_metadata.req_context.get_state(P2PSourceInfo)
        if session := source and self._sessions.get(source.peer_id):
            self._pulls[job_metadata.job_id] = _Pull(session, job_metadata.chunk_ids.tolist())
        super().submit_load(job_metadata)

    def get_finished_jobs(self) -> Any:
        results = super().get_finished_jobs()
        for result in results:
            if (pull := self._pulls.pop(result.job_id, None)) and not result.success:
                pull.aborted, result.deferred_release = result.deferred_release, pull.released
                pull.failed_at = time.monotonic()
                self._failed.append(pull)
        if self._is_resetting:  # which vLLM refuses while any memory is held
            for pull in self._failed:
                pull.released.set()
        elif self._failed:
            self._failed = [pull for pull in self._failed if not self._release(pull)]
        return results

    def drain_jobs(self) -> None:
        super().drain_jobs()
        self._is_resetting = True

    def end_reset(self) -> None:
        """Takes the memory back that the reset has freed."""
        manager = self._spec.get_manager()
        with manager.lock:
            self._is_resetting, host = False, manager.primary_tier
            if held := {chunk for pull in self._failed for chunk in pull.chunk_ids}:
                host._num_allocated_chunks = host._num_chunks
                host._free_list[:] = set(range(host._num_chunks)) - held

    def _release(self, pull: _Pull) -> bool:
        if not self._has_stopped(pull):
            return False
        if pull.released.is_set():  # for a reset
            self._spec.get_manager().primary_tier._free_list.extend(pull.chunk_ids)
        pull.released.set()
        return True

    def _has_stopped(self, pull: _Pull) -> bool:
        """vLLM lets a peer shake hands again only once its old transfers are over."""
        now, peer = time.monotonic(), pull.session.peer_id
        if (session := self._sessions.get(peer)) is pull.session:
            return not pull.aborted or pull.aborted.is_set()
        if (session and session.ready) or now > pull.failed_at + _LIMIT_S:
            return True
        if now < pull.probed_at + _PROBE_INTERVAL_S:
            return bool(pull.probe and not pull.probe.connected and pull.probe._death_reason is None)
        pull.probe, pull.probed_at = self._get_or_create_session(peer), now
        if pull.probe and pull.probe._connected_at < now - _PROBE_INTERVAL_S:
            pull.probe = None
        return False
