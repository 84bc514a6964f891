"""A served name is what a request asks for: a model's own name, an alias or a LoRA adapter."""

from collections import Counter
from collections.abc import Container
from functools import cached_property

from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._fleet.pool import Pool
from dpmesh.scheduler._latency.history import History
from dpmesh.scheduler._latency.speed import Speed
from dpmesh.scheduler._prefix.index import PrefixIndex
from dpmesh.scheduler._prefix.match import Match
from dpmesh.scheduler._request import Request
from dpmesh.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL


class ServedName:
    """The replicas that answer to one name, and what that name's recent requests were like."""

    def __init__(self, index: PrefixIndex, pool: Pool | None = None) -> None:
        self.pool = pool or Pool(Speed())  # whose SLO its requests get
        self.pools = Counter[Pool]()  # its replicas in each; there are several if models share an alias
        self.endpoints: dict[str, Endpoint] = {}
        self.ready: dict[Endpoint, None] = {}
        self.history = History()
        self.last_leased = ""  # a replica
        self._index = index

    def match(self, request: Request) -> Match:
        return self._index.match(request.prompt, request.prompt_tokens, self.history.token_scale(request))

    def cold_prefill_s(self, request: Request) -> float:
        return self.pool.speed.prefill_s(0, request.prompt_tokens * self.history.token_scale(request))

    def ttft_limit_s(self, request: Request) -> float:
        return self.pool.slo.ttft_limit_s(self.cold_prefill_s(request))

    def context_tokens(self, request: Request, first_prompt_tokens: int) -> int:
        """See `Request.context_tokens`. A guess that is too low costs a retry on a longer replica."""
        shortest, longest = self.context_range
        if shortest == longest or not request.sequences:
            return 0
        prompt_tokens = max(first_prompt_tokens, request.prompt_tokens // request.sequences)
        output_tokens = request.max_output_tokens or request.like_outputs[-1]
        needed = round(prompt_tokens * self.history.token_scale(request)) + output_tokens
        return needed if needed > shortest else 0

    def set_ready(self, endpoint: Endpoint, ready: bool) -> None:
        self.ready.setdefault(endpoint) if ready else self.ready.pop(endpoint, None)
        for name in ("context_range", "starters", "finishers"):
            self.__dict__.pop(name, None)

    @cached_property
    def starters(self) -> dict[Endpoint, None]:
        """The ready replicas that compute prompts. A decoder that nothing would be handed to is one."""
        needs = {each.stream_needs for each in self.ready if each.info.role == ROLE_PREFILL}
        found = {
            each: None
            for each in self.ready
            if each.info.role != ROLE_DECODE or not any(map(each.can_continue, needs))
        }
        return found if len(found) < len(self.ready) else self.ready

    @cached_property
    def finishers(self) -> dict[Endpoint, None]:
        """The ready replicas whose role lets them decode, or all if there is none."""
        others = {each: None for each in self.ready if each.info.role != ROLE_PREFILL}
        return others if 0 < len(others) < len(self.ready) else self.ready

    def ready_for(self, request: Request) -> dict[Endpoint, None]:
        """Those whose role suits it. Roles give way to failures, and to a request that cannot be split."""
        if request.origin and request.earlier_tokens:
            return self.finishers
        is_split = request.max_output_tokens == 1 or (request.can_hand_over and not request.avoid)
        return self.starters if is_split else self.ready

    @cached_property
    def context_range(self) -> tuple[int, int]:
        """The shortest and the longest `max_model_len` among its ready replicas."""
        lengths = [endpoint.load.max_model_len for endpoint in self.ready]
        return min(lengths, default=0), max(lengths, default=0)

    def next_open(self, count: int, among: Container[Endpoint], but: Container[Endpoint]) -> list[Endpoint]:
        return [endpoint for pool in self.pools for endpoint in pool.next_open(count, among, but)]
