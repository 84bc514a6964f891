"""Answers a shim's scrape with the engine's own metrics, labelled by replica and ready to be put together.

An engine's clock for a request starts when it gets the request, after the wait in the scheduler's queue. So
the three histograms that count waiting are kept here, from when the caller asked, in place of the engine's.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import prometheus_client
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

from dpmesh._errors import MeshError
from dpmesh._headers import Headers
from dpmesh._metrics import rendered
from dpmesh._routes import METRICS
from dpmesh.replica._engines.engine import Engine, HttpReply, Work
from dpmesh.v1.error_pb2 import INTERNAL, INVALID_REQUEST
from dpmesh.v1.fleet_pb2 import ReplicaInfo
from dpmesh.v1.replica_pb2 import HttpRequest, MetricFamilies, MetricFamily, Start

MAX_PAGE_BYTES = 4 << 20
_KEPT = ("vllm:", "http_")  # the others describe a process, and the shim has its own of those names
_FIRST_TOKEN, _WHOLE = "vllm:time_to_first_token_seconds", "vllm:e2e_request_latency_seconds"
_QUEUE = "vllm:request_queue_time_seconds"
# vLLM's own bounds, which alerts name in `le`.
_FIRST_TOKEN_BOUNDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_REQUEST_BOUNDS = (
    0.3,
    0.5,
    0.8,
    1,
    1.5,
    2,
    2.5,
    5,
    10,
    15,
    20,
    30,
    40,
    50,
    60,
    120,
    240,
    480,
    960,
    1920,
    7680,
)
_TIMED = {
    _FIRST_TOKEN: (
        "From a request's arrival to its first token",
        (*_FIRST_TOKEN_BOUNDS, 20, 40, 80, 160, 640, 2560),
    ),
    _WHOLE: ("From a request's arrival to its end", _REQUEST_BOUNDS),
    _QUEUE: ("The wait in the scheduler's queue; the sum includes the wait in the engine's", _REQUEST_BOUNDS),
}


class EngineMetrics:
    """One replica's share of the shim's /metrics."""

    def __init__(self, info: ReplicaInfo) -> None:
        self._info = info
        self._timed = {
            name: prometheus_client.Histogram(name, description, buckets=bounds, registry=None)
            for name, (description, bounds) in _TIMED.items()
        }

    def note_first_token(self, work: Work) -> None:
        """Only the first call counts. A stream that moved here had its first token elsewhere."""
        if not work.is_timed and not work.journal.is_continued:
            self._timed[_QUEUE].observe(_waited_s(work))
            self._timed[_FIRST_TOKEN].observe(_age_s(work, work.first_token_at))
        work.is_timed = True

    def note_answer(self, work: Work) -> None:
        self.note_first_token(work)
        self._timed[_WHOLE].observe(_age_s(work, work.answered_at))

    async def answer(self, engine: Engine, start: Start, reply: HttpReply) -> None:
        request, work = HttpRequest(path=METRICS.path, method="GET"), Work(start.request_id, {})
        if not start.HasField("scrape"):
            return await engine.http(request, work, reply)
        page = _Page()
        try:
            await engine.http(request, work, page)
        except MeshError as error:
            if error.reason != INVALID_REQUEST:  # the sim engine has no metrics of its own
                raise
        own = [family for histogram in self._timed.values() for family in histogram.collect()]
        try:
            body = await asyncio.to_thread(self._families, page.body, own, start.scrape.histograms)
        except ValueError as error:
            raise MeshError(INTERNAL, f"the engine's metrics cannot be read: {error}") from None
        reply.start(200, "application/x-protobuf")
        reply.write(body, last=True)

    def _families(self, page: bytes, own: list[Metric], histograms: bool) -> bytes:
        theirs = {family.name: family for family in text_string_to_metric_families(page.decode())}
        queue = theirs.get(_QUEUE)
        in_engine_s = (
            sum(sample.value for sample in queue.samples if sample.name.endswith("_sum")) if queue else 0
        )
        labels = {"engine": "0", "model_name": self._info.models[0]}
        for family in own:
            family.samples = [
                sample._replace(
                    labels=sample.labels | labels,
                    value=sample.value + in_engine_s * (sample.name == f"{_QUEUE}_sum"),
                )
                for sample in family.samples
            ]
            theirs[family.name] = family
        kept = (family for family in theirs.values() if histograms or family.type != "histogram")
        return MetricFamilies(families=_labelled(kept, self._info.id)).SerializeToString()


@dataclass
class _Page:
    """Collects the engine's own answer to /metrics."""

    body: bytes = b""

    def start(self, status: int, content_type: str, headers: Headers = ()) -> None:
        if status != 200:
            raise MeshError(INTERNAL, f"the engine answers {METRICS.path} with status {status}")

    def write(self, body: bytes, *, last: bool) -> None:
        self.body += body
        if len(self.body) > MAX_PAGE_BYTES:
            raise MeshError(
                INTERNAL, f"the engine's metrics are over the limit of {MAX_PAGE_BYTES >> 20} MiB"
            )


def _waited_s(work: Work) -> float:
    return work.start.waited_s if 0 < work.start.waited_s < 1e9 else 0.0


def _age_s(work: Work, at: float) -> float:
    return _waited_s(work) + (at or time.monotonic()) - work.admitted_at


def _labelled(families: Iterable[Metric], replica_id: str) -> Iterator[MetricFamily]:
    for family in families:
        family.samples = [
            sample._replace(labels=sample.labels | {"replica": replica_id})
            for sample in family.samples
            if not sample.name.endswith("_created")
        ]
        if family.samples and family.name.startswith(_KEPT):
            yield rendered(family)
