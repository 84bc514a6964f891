"""Gathers vLLM's own metrics from the replicas, and adds the scheduler's queue to its waiting requests."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from google.protobuf.message import DecodeError
from prometheus_client.core import GaugeMetricFamily

from dpmesh._errors import MeshError
from dpmesh._metrics import rendered
from dpmesh._routes import METRICS
from dpmesh.client._calls.router import Router
from dpmesh.client._streams.link import Attempt
from dpmesh.v1.error_pb2 import REPLICA_LOST
from dpmesh.v1.fleet_pb2 import ModelStatus
from dpmesh.v1.operations_pb2 import Route
from dpmesh.v1.replica_pb2 import HttpRequest, MetricFamilies, MetricFamily, Scrape, Start

ANSWER_LIMIT_S = 2.0  # for which a replica may hold up a scrape
MAX_REPLICAS = 1024
MAX_WITH_HISTOGRAMS = 64  # five lines in six are theirs
MAX_BYTES = 32 << 20
QUEUE_LABEL = "queue"  # in place of a replica's id
_AT_ONCE = 256


@dataclass
class Gathered:
    """What the replicas gave to one scrape."""

    families: list[MetricFamily] = field(default_factory=list)
    answered: dict[str, bool] = field(default_factory=dict)  # by replica id
    size_bytes: int = 0


class EngineScraper:
    """Scrapes the replicas over the streams that the shim has to them. They do the parsing themselves."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._asking = asyncio.Lock()
        self._asked_at = 0.0
        self._last = Gathered()

    async def text(self, routes: Sequence[Route], models: Sequence[ModelStatus]) -> bytes:
        """Scrapes that wait together share one round. None is older, or counters could seem to fall."""
        called_at = time.monotonic()
        async with self._asking:
            if self._asked_at <= called_at:
                self._asked_at = time.monotonic()
                self._last = await self._gather(routes)
        up = GaugeMetricFamily("dpmesh_replica_scraped", "1 if its vllm metrics are here", labels=["replica"])
        for replica_id, answered in self._last.answered.items():
            up.add_metric([replica_id], +answered)
        return merged([*self._last.families, *_queues(models), rendered(up)])

    async def _gather(self, routes: Sequence[Route]) -> Gathered:
        gathered, turn = Gathered(), asyncio.Semaphore(_AT_ONCE)

        async def ask(route: Route, histograms: bool) -> None:
            gathered.answered[route.replica_id] = False
            with suppress(MeshError, DecodeError):
                async with turn:
                    scrape = Scrape(histograms=histograms)
                    attempt, body = await read_metrics(self._router, route, ANSWER_LIMIT_S, scrape)
                gathered.size_bytes += len(body)
                # A replica of an earlier release answers with its engine's text.
                if attempt.content_type == "application/x-protobuf" and gathered.size_bytes <= MAX_BYTES:
                    gathered.families += MetricFamilies.FromString(body).families
                    gathered.answered[route.replica_id] = True

        chosen = enumerate(in_order_of_detail(routes)[:MAX_REPLICAS])
        with suppress(TimeoutError):
            async with asyncio.timeout(2 * ANSWER_LIMIT_S):
                await asyncio.gather(*(ask(route, place < MAX_WITH_HISTOGRAMS) for place, route in chosen))
        return gathered


async def read_metrics(
    router: Router, route: Route, limit_s: float, scrape: Scrape | None = None
) -> tuple[Attempt, bytes]:
    """One replica's answer. Without `scrape`, it is the engine's own text."""
    start = Start(http=HttpRequest(path=METRICS.path, method="GET"), scrape=scrape)
    attempt, body = router.link(route.address).start(start), b""
    silent = MeshError(REPLICA_LOST, f"replica {route.replica_id!r} does not answer")
    timer = asyncio.get_running_loop().call_later(limit_s, attempt.abort, silent)
    try:
        while not attempt.complete:
            await attempt.wait()
            body += b"".join(iter(attempt.take, None))
    finally:
        timer.cancel()
        attempt.close()
    return attempt, body


def in_order_of_detail(routes: Iterable[Route]) -> list[Route]:
    """The models take turns, so that each has histograms. Every shim and worker finds the same order."""
    taken, places = Counter[str](), {}
    for route in (routes := sorted(routes, key=lambda route: route.replica_id)):
        taken[route.models[0]] += 1
        places[route.replica_id] = taken[route.models[0]]
    return sorted(routes, key=lambda route: places[route.replica_id])


def merged(families: Iterable[MetricFamily]) -> bytes:
    """The format wants each family once, with all its samples together."""
    parts: dict[str, list[bytes]] = {}
    for family in families:
        parts.setdefault(family.name, [family.head]).append(family.samples)
    return b"".join(part for family in parts.values() for part in family)


def _queues(models: Sequence[ModelStatus]) -> list[MetricFamily]:
    keys = ["engine", "model_name", "replica"]
    waiting = GaugeMetricFamily("vllm:num_requests_waiting", "Requests that wait to be run", labels=keys)
    why = GaugeMetricFamily(f"{waiting.name}_by_reason", "The same, by reason", labels=[*keys, "reason"])
    for model in models:
        waiting.add_metric(["0", model.model, QUEUE_LABEL], model.queued_requests)
        why.add_metric(["0", model.model, QUEUE_LABEL, "capacity"], model.queued_requests)
    return [rendered(waiting), rendered(why)]
