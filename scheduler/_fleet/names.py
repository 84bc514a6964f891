"""A served name is what a request asks for: a model's own name, an alias or a LoRA adapter."""

from collections import Counter
from collections.abc import Container

from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._fleet.pool import Pool
from dpmesh.scheduler._latency.history import History
from dpmesh.scheduler._latency.speed import Speed
from dpmesh.scheduler._prefix.index import Match, PrefixIndex
from dpmesh.scheduler._request import Request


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
        return self._index.match(request.prompt, request.prompt_tokens, self.history.token_scale)

    def cold_prefill_s(self, request: Request) -> float:
        return self.pool.speed.prefill_s(0, request.prompt_tokens * self.history.token_scale)

    def next_open(self, count: int, but: Container[Endpoint]) -> list[Endpoint]:
        return [endpoint for pool in self.pools for endpoint in pool.next_open(count, self.ready, but)]
