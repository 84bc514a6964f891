"""Decides when a replica sends a heartbeat, and what it says. The simulator's replicas use this too."""

from dpmesh._lifecycle import State
from dpmesh.replica._engines.engine import Fetched
from dpmesh.v1.fleet_pb2 import Load
from dpmesh.v1.scheduler_pb2 import HeartbeatRequest

IDLE_INTERVAL_S = 1.0
# After a change, so that the request or the token that caused it is on its way first.
LAG_S = 0.001
# The scheduler can foresee steps that only decode, and a heartbeat costs a replica as much as three tokens.
_DECODING_INTERVAL_S = 0.1


class NextHeartbeat:
    """The heartbeat that a replica will send next. Its owner adds what becomes of each lease to `draft`."""

    def __init__(self) -> None:
        self.draft = HeartbeatRequest()
        self._reported, self._reported_at = Load(), 0.0
        self._steps_to_report = 0

    def first_token(self, lease_id: int, prompt_tokens: int, cached_tokens: int, fetched: Fetched) -> None:
        self.draft.first_tokens.add(
            lease_id=lease_id, prompt_tokens=prompt_tokens, cached_tokens=cached_tokens, **fetched._asdict()
        )

    def report_steps(self, steps: int) -> None:
        """Makes this many of the coming steps news, whatever they do."""
        self._steps_to_report = max(steps, self._steps_to_report)

    def step_is_news(self, now: float) -> bool:
        """Call it once for each step. A request's first token or end is news in any case."""
        if self._steps_to_report:
            self._steps_to_report -= 1
            return True
        return now - self._reported_at >= _DECODING_INTERVAL_S or self._reported.queued_tokens > 0

    def finish(self, state: State, load: Load, max_num_seqs: int, now: float) -> HeartbeatRequest:
        """Returns the draft with the state and the load filled in, and begins a new one."""
        heartbeat, self.draft = self.draft, HeartbeatRequest()
        heartbeat.state = state
        heartbeat.load.CopyFrom(load)
        heartbeat.load.seq_headroom = max(0, max_num_seqs - load.running - load.waiting)
        self._reported, self._reported_at = heartbeat.load, now
        return heartbeat
