"""One request, from its place in the queue to its last token."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from dpmesh._limits import MAX_PREFIX_HASHES, MAX_SEQUENCES
from dpmesh.v1 import error_pb2 as errors
from dpmesh.v1.scheduler_pb2 import PRIORITY_BATCH, AssignRequest

MAX_TENANT_CHARS = 256


@dataclass(slots=True, eq=False)
class Ticket:
    id: int = 0
    model: str = ""
    prompt_tokens: int = 1  # the caller's estimate, as `ends` are
    sequences: int = 1
    max_output_tokens: int = 0
    hashes: Sequence[int] = ()
    ends: Sequence[int] = ()
    batch: bool = False
    tenant: str = ""
    avoid: frozenset[int] = frozenset()
    arrived_at: float = 0.0
    deadline: float = math.inf
    retry: bool = False
    like_outputs: Sequence[int] = ()  # the sorted output lengths of recent requests like it

    # While it waits.
    due_at: float = 0.0  # its rank in the queue
    late: bool = False  # it will miss the first-token target, or is a batch request whose turn has come
    waits_for: str = ""  # a replica
    claim_s: float = 0.0  # what it will add there, for those behind it
    bearable_harm: float = math.inf
    review_at: float = 0.0
    held_at: float = math.inf  # when a batch request first found no room
    serial: int = field(default_factory=count().__next__)

    # On a replica, in the engine's own tokens.
    tokens: int = 0
    cached_tokens: int = 0
    computed_tokens: int = 0  # includes the cached ones
    unheld_tokens: int = 0  # KV room that it has yet to take
    known_pieces: int = 0  # those that the replica's index had already
    first_token_at: float = 0.0
    first_token_step: int = 0
    output_tokens: int = 0  # known at its end

    @classmethod
    def of(cls, request: AssignRequest, model: str, now: float) -> "Ticket":
        demand, timed = request.demand, request.HasField("timeout_s") and not math.isnan(request.timeout_s)
        return cls(
            id=request.id,
            model=model,
            prompt_tokens=demand.prompt_tokens,
            sequences=demand.sequences if demand.HasField("sequences") else 1,
            max_output_tokens=demand.max_output_tokens,
            hashes=array("Q", demand.prefix_hashes[:MAX_PREFIX_HASHES]),
            ends=array("I", demand.prefix_ends[:MAX_PREFIX_HASHES]),
            batch=request.priority == PRIORITY_BATCH,
            tenant=request.tenant,
            avoid=frozenset(request.avoid),
            arrived_at=now - (min(request.waited_s, 1e6) if request.waited_s > 0 else 0),
            deadline=now + request.timeout_s if timed else math.inf,
            retry=request.waited_s > 0,
        )

    def __lt__(self, other: "Ticket") -> bool:
        return (self.due_at, self.serial) < (other.due_at, other.serial)

    @property
    def usual_output_tokens(self) -> int:
        median = self.like_outputs[len(self.like_outputs) // 2]
        return min(median, self.max_output_tokens or median)

    def overdue(self, now: float) -> bool:
        """It has let others pass for long enough, and goes as soon as there is room."""
        return self.late and now >= self.due_at

    def fault(self) -> errors.Error | None:
        ends = [*self.ends, self.prompt_tokens]
        if len(self.hashes) != len(self.ends) or ends != sorted(ends):
            message = "prefix_ends must have one entry for each hash, rising to at most prompt_tokens"
        elif len(self.tenant) > MAX_TENANT_CHARS:
            message = f"the tenant's name is over the limit of {MAX_TENANT_CHARS} characters"
        elif self.sequences > MAX_SEQUENCES:
            message = f"sequences is over the limit of {MAX_SEQUENCES}"
        else:
            return None
        return errors.Error(reason=errors.INVALID_REQUEST, message=message)
