"""One replica in the scheduler's books: its last heartbeat plus the leases that it has not yet seen."""

from dataclasses import dataclass

from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.scheduler_pb2 import HeartbeatRequest

RESOURCES = (fleet.RESOURCE_SEQUENCES, fleet.RESOURCE_KV_CACHE, fleet.RESOURCE_PREFILL)


@dataclass(frozen=True, slots=True)
class Need:
    prompt_tokens: int
    sequences: int


class Member:
    def __init__(self, info: fleet.ReplicaInfo) -> None:
        self.info = info
        self.state = fleet.REPLICA_STATE_LOADING
        self.sequence = 0
        self.heard_at = 0.0
        self.last_turn = 0  # which assignment it got last; the oldest wins a tie
        self._reported = fleet.Load()
        self._leased_tokens = 0
        self._leased_sequences = 0

    @property
    def ready(self) -> bool:
        return self.state == fleet.REPLICA_STATE_READY

    @property
    def sequences(self) -> int:
        return self._reported.running + self._reported.waiting + self._leased_sequences

    @property
    def queued_tokens(self) -> int:
        return self._reported.queued_tokens + self._leased_tokens

    @property
    def seq_headroom(self) -> int:
        return max(0, self._reported.seq_headroom - self._leased_sequences)

    @property
    def kv_share(self) -> float:
        total = self.info.capacity.total_blocks
        return 1 - self._reported.free_blocks / total if total else 0.0

    def hear(self, heartbeat: HeartbeatRequest, now: float) -> None:
        self.sequence, self.heard_at = heartbeat.sequence, now
        self.state, self._reported = heartbeat.state, heartbeat.load

    def add_lease(self, need: Need) -> None:
        self._leased_tokens += need.prompt_tokens
        self._leased_sequences += need.sequences

    def drop_lease(self, need: Need) -> None:
        self._leased_tokens -= need.prompt_tokens
        self._leased_sequences -= need.sequences

    def shares(self) -> tuple[float, float, float]:
        """How much of each of RESOURCES is in use, from 0 to 1."""
        capacity = self.info.capacity
        if not capacity.max_num_seqs:
            return 0.0, 0.0, 0.0
        prefill = min(1.0, self.queued_tokens / max(1, capacity.max_num_batched_tokens))
        return 1 - self.seq_headroom / capacity.max_num_seqs, self.kv_share, prefill

    def status(self) -> fleet.ReplicaStatus:
        status = fleet.ReplicaStatus(
            info=self.info,
            state=self.state,
            load=self._reported,
            utilization=round(100 * max(self.shares()), 1),
        )
        status.load.queued_tokens = self.queued_tokens
        status.load.seq_headroom = self.seq_headroom
        status.load.waiting += self._leased_sequences
        return status
