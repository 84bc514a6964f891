"""A request as the scheduler knows it: what was asked, its place in the queue, and its run on a replica."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from dpmesh._limits import MAX_MODEL_NAME_CHARS, MAX_SEQUENCES
from dpmesh.scheduler._prefix.cache import IndexedPrompt
from dpmesh.v1.lease_pb2 import MoveReason
from dpmesh.v1.scheduler_pb2 import PRIORITY_BATCH, AssignRequest

MAX_TENANT_CHARS = 256
MAX_REQUEST_ID_CHARS = 256
_MAX_AVOIDED = 256


class StreamNeeds(NamedTuple):
    """What a replica must offer to continue any stream of another replica."""

    weights: int
    continuation: int
    max_model_len: int


@dataclass(slots=True, eq=False)
class Origin:
    """Where a request that moves comes from, and what its next replica must match."""

    reason: MoveReason.ValueType
    replica_id: str
    needs: StreamNeeds
    leased: "LeasedRequest | None"  # its run there, if this scheduler placed it


@dataclass(slots=True, eq=False)
class Request:
    """What a caller asked for. The core fills it in at arrival, and nothing changes it later."""

    id: int = 0
    request_id: str = ""
    model: str = ""
    prompt_tokens: int = 1  # the caller's estimate
    sequences: int = 1
    max_output_tokens: int = 0
    batch: bool = False
    tenant: str = ""
    weights: int = 0  # a stream that has begun may continue only on these
    avoid: Sequence[int] = ()  # the incarnations that have failed it
    order: int = 0  # the lowest goes first in its flow
    media_tokens: int = 0  # of `prompt_tokens`
    later_slice: bool = False
    earlier_tokens: int = 0  # of `prompt_tokens`: the output of all its sequences on other replicas
    origin: Origin | None = None
    can_hand_over: bool = False  # its caller can move it, and it has one prompt, whose KV would go along
    context_tokens: int = 0  # the `max_model_len` that it is likely to need, or zero if every replica has it
    asked_at: float = 0.0
    arrived_at: float = 0.0  # earlier than `asked_at` for a retry
    retry: bool = False
    deadline: float = math.inf
    like_outputs: Sequence[int] = ()  # the sorted output lengths of recent requests like it
    prompt: IndexedPrompt | None = None  # its entry in the prefix index

    @classmethod
    def of(cls, ask: AssignRequest, model: str, now: float) -> "Request":
        demand = ask.demand
        request = cls(
            ask.id,
            ask.request_id[:MAX_REQUEST_ID_CHARS],
            model[: MAX_MODEL_NAME_CHARS + 1],  # so that a longer name matches none
            demand.prompt_tokens,
            demand.sequences or int(not demand.HasField("sequences")),
            demand.max_output_tokens,
            ask.priority == PRIORITY_BATCH,
            ask.tenant[: MAX_TENANT_CHARS + 1],
            ask.weights,
            ask.avoid[:_MAX_AVOIDED] or (),
            ask.order,
            min(demand.media_tokens, demand.prompt_tokens),
            ask.later_slice,
            min(ask.output_tokens, demand.prompt_tokens),
        )
        ends = demand.prefix_ends
        has_one_prompt = request.sequences == 1 or bool(
            ends and ends[-1] + ask.output_tokens >= demand.prompt_tokens
        )
        request.can_hand_over = ask.can_move and has_one_prompt
        request.asked_at = request.arrived_at = now
        if ask.waited_s > 0:
            request.arrived_at, request.retry = now - min(ask.waited_s, 1e6), True
        if ask.HasField("timeout_s"):  # NaN, like infinity, never comes due
            request.deadline = now + ask.timeout_s
        return request

    @property
    def is_after_failure(self) -> bool:
        """A move is hurried as a retry is, though nothing has failed."""
        return self.retry and not self.origin

    @property
    def usual_output_tokens(self) -> int:
        median = self.like_outputs[len(self.like_outputs) // 2]
        return min(median, self.max_output_tokens or median)

    def fault(self) -> str | None:
        """Says which limit the request is over, if any."""
        if len(self.tenant) > MAX_TENANT_CHARS:
            return f"the tenant's name is over the limit of {MAX_TENANT_CHARS} characters"
        if self.sequences > MAX_SEQUENCES:
            return f"sequences is over the limit of {MAX_SEQUENCES}"
        return None


@dataclass(slots=True, eq=False)
class QueueEntry:
    """A request while it waits for a replica. Only the `_queueing` package changes it."""

    request: Request
    due_at: float = 0.0  # its rank in the queue
    late: bool = False  # it will miss the TTFT objective, or is a batch request whose turn has come
    waits_for: str = ""  # a replica
    waits_by_choice: bool = False
    claim_s: float = 0.0  # the prefill that it will add there, for those behind it
    bearable_harm: float = math.inf
    review_at: float = 0.0  # when to score it again, if there is no news
    held_at: float = math.inf  # when a batch request first found no room
    burden: float = 0.0  # its work over its TTFT limit, if its model sheds load
    serial: int = field(default_factory=count().__next__)

    def __lt__(self, other: "QueueEntry") -> bool:
        if self.request.order != other.request.order:
            return self.request.order < other.request.order
        return self.due_at < other.due_at or (self.due_at == other.due_at and self.serial < other.serial)

    def overdue(self, now: float) -> bool:
        """Whether it has let others pass for long enough, and goes as soon as there is room."""
        return self.late and now >= self.due_at


@dataclass(slots=True, eq=False)
class LeasedRequest:
    """A request that has been placed, sized in the engine's tokens. Its `ReplicaLoad` keeps it up to date."""

    request: Request
    tokens: int
    cached_tokens: int  # as predicted
    computed_tokens: int  # includes the cached ones
    unheld_tokens: int  # KV room that it has yet to take
    found_tokens: int | None = None  # in the engine's cache, known at the first token
    fetched: tuple[int, int, float] = (0, 0, 0.0)  # of those: from host memory, from a peer, and the wait
    peer_id: str = ""  # that it was told to pull from
    hands_over: bool = False  # so it should leave soon after its first token
    first_token_at: float = 0.0
    first_token_step: int = 0
    output_tokens: int = 0  # of each sequence; known at its end, and zero if it never began
    ended_at: float = math.inf
    lost: bool = False  # with its replica
    began: tuple[float, float] | None = None  # before a move: its TTFT, and when its first token came
    advised_at: float = -math.inf
    advised_to: str = ""  # a replica
    moved: bool = False

    def take_over(self) -> None:
        """Notes that it continues its origin's run, so that the two are judged as one."""
        if (origin := self.request.origin) and (earlier := origin.leased):
            earlier.moved, origin.leased = True, None  # or a chain of moves would stay in memory
            self.began = earlier.began if earlier.found_tokens is None else earlier.first_token
            if not self.began and self.request.earlier_tokens and not earlier.request.earlier_tokens:
                asked_at = self.request.asked_at  # it has outrun the heartbeat with its first token
                self.began = asked_at - earlier.request.arrived_at, asked_at

    @property
    def first_token(self) -> tuple[float, float]:
        """Its TTFT, and when that ended. An answer that outlived a replica had its own long ago."""
        ttft_s = 0.0 if self.request.earlier_tokens else self.first_token_at - self.request.arrived_at
        return self.began or (ttft_s, self.first_token_at)

    @property
    def whole_output_tokens(self) -> int:
        return self.output_tokens + self.request.earlier_tokens // max(1, self.request.sequences)
