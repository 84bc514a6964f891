"""One request, from its place in the queue to its last token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from dpmesh._limits import MAX_MODEL_NAME_CHARS, MAX_PREFIX_HASHES, MAX_SEQUENCES
from dpmesh.scheduler._prefix.tree import Node
from dpmesh.v1.error_pb2 import ERROR_REASON_UNSPECIFIED, ErrorReason
from dpmesh.v1.scheduler_pb2 import PRIORITY_BATCH, AssignRequest

MAX_TENANT_CHARS = 256
MAX_REQUEST_ID_CHARS = 256
_MAX_AVOIDED = 256
_COMMON_FORKS = 5  # a prefix that so many prompts branch from is worth having on every replica

# A tenant and weights. Streams that wait for certain weights have their own, and so hold up no others.
Flow = tuple[str, int]
# A replica that was priced: its id, cost, harm, cached tokens, queued and own prefill, and sequences.
Choice = tuple[str, float, float | None, int, float, float, int]


@dataclass(slots=True, eq=False)
class Ticket:
    id: int = 0
    request_id: str = ""
    model: str = ""
    prompt_tokens: int = 1  # the caller's estimate
    sequences: int = 1
    max_output_tokens: int = 0
    batch: bool = False
    tenant: str = ""
    arrived_at: float = 0.0
    deadline: float = math.inf
    retry: bool = False
    avoid: Sequence[int] = ()
    weights: int = 0
    like_outputs: Sequence[int] = ()  # the sorted output lengths of recent requests like it

    # Its prompt in the tree. `survey` sets the last two, and `tokens`.
    leaf: Node | None = None
    pieces: int = 0
    home: Node | None = None  # the longest prefix that any replica has
    common_tokens: int = 0  # the part of that which belongs to everyone, as a system prompt does

    # While it waits.
    due_at: float = 0.0  # its rank in the queue
    late: bool = False  # it will miss the first-token target, or is a batch request whose turn has come
    waits_for: str = ""  # a replica
    waits_by_choice: bool = False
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
    known_tokens: int = 0  # those that the index gave the replica, whatever the trust in it
    first_token_at: float = 0.0
    first_token_step: int = 0
    output_tokens: int = 0  # known at its end

    # For the record.
    asked_at: float = 0.0  # later than `arrived_at` for a retry
    answered_at: float = math.inf  # with a lease or a refusal
    ended_at: float = math.inf
    choices: list[Choice] = field(default_factory=list)  # the chosen one first
    found_tokens: int | None = None  # in the engine's cache, once it has the first token
    lost: bool = False  # with its replica
    refusal: ErrorReason.ValueType = ERROR_REASON_UNSPECIFIED

    @classmethod
    def of(cls, request: AssignRequest, model: str, now: float) -> "Ticket":
        demand = request.demand
        ticket = cls(
            request.id,
            request.request_id[:MAX_REQUEST_ID_CHARS],
            model[: MAX_MODEL_NAME_CHARS + 1],  # so that a longer name matches none
            demand.prompt_tokens,
            demand.sequences or int(not demand.HasField("sequences")),
            demand.max_output_tokens,
            request.priority == PRIORITY_BATCH,
            request.tenant,
            now,
        )
        ticket.asked_at, ticket.weights, ticket.avoid = (
            now,
            request.weights,
            request.avoid[:_MAX_AVOIDED] or (),
        )
        if request.waited_s > 0:
            ticket.arrived_at, ticket.retry = now - min(request.waited_s, 1e6), True
        if request.HasField("timeout_s") and not math.isnan(request.timeout_s):
            ticket.deadline = now + request.timeout_s
        return ticket

    def __lt__(self, other: "Ticket") -> bool:
        return self.due_at < other.due_at or (self.due_at == other.due_at and self.serial < other.serial)

    @property
    def flow(self) -> Flow:
        return self.tenant, self.weights

    @property
    def usual_output_tokens(self) -> int:
        median = self.like_outputs[len(self.like_outputs) // 2]
        return min(median, self.max_output_tokens or median)

    def overdue(self, now: float) -> bool:
        """It has let others pass for long enough, and goes as soon as there is room."""
        return self.late and now >= self.due_at

    def enter(self, request: AssignRequest, root: Node) -> str | None:
        """Puts its prompt in the tree, or says what is wrong with the request."""
        demand = request.demand
        hashes, ends = demand.prefix_hashes, demand.prefix_ends[:MAX_PREFIX_HASHES]
        if len(self.tenant) > MAX_TENANT_CHARS:
            self.tenant = ""
            return f"the tenant's name is over the limit of {MAX_TENANT_CHARS} characters"
        if self.sequences > MAX_SEQUENCES:
            return f"sequences is over the limit of {MAX_SEQUENCES}"
        if min(len(hashes), MAX_PREFIX_HASHES) != len(ends) or (
            ends and (ends[-1] > self.prompt_tokens or ends != sorted(ends))
        ):
            return "prefix_ends must have one entry for each hash, rising to at most prompt_tokens"
        if ends:
            self.leaf, self.pieces = root.pin(hashes, ends), len(ends)
        return None

    def survey(self, token_scale: float) -> None:
        """Reads what the tree now says of its prompt, before it is priced."""
        node, home, common_tokens = self.leaf, None, 0
        while node and node.parent:
            if node.holders:
                home = home or node
                if node.forks >= _COMMON_FORKS:
                    common_tokens = node.end
                    break
            node = node.parent
        self.home, self.common_tokens = home, common_tokens
        if home and home.estimate <= self.prompt_tokens:
            self.tokens = home.end + round((self.prompt_tokens - home.estimate) * token_scale)
        else:
            self.tokens = round(self.prompt_tokens * token_scale)

    def close(self, now: float) -> None:
        """It stays only as a record, and must not keep its prompt's nodes alive."""
        self.ended_at, self.leaf, self.home = now, None, None
