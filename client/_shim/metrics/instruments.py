"""Makes the instruments that Prometheus scrapes and OTLP pushes, under one name each.

prometheus_client keeps the counts, since it can sum a shim's workers and takes a tenth of the time that
OpenTelemetry's SDK does. The meter does nothing unless an exporter is configured.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import prometheus_client
import psutil
from opentelemetry.metrics import Meter, NoOpMeter, Observation
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

Labels = tuple[str, ...]
_WORKERS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # names the folder in which workers keep their counts

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


class Reading(NamedTuple):
    """A metric whose values are looked up when it is collected."""

    name: str
    description: str
    keys: Labels
    read: Callable[[], Iterable[tuple[Labels, float]]]
    only_rises: bool = False


class Metrics(Collector):
    """All the metrics of one shim, whichever way they are exported."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._counts = prometheus_client.CollectorRegistry()
        self._readings: list[Reading] = []

    def seconds(
        self, name: str, description: str, keys: Labels, buckets: Sequence[float]
    ) -> Callable[[float, Labels], None]:
        """Returns the function that records in a histogram."""
        scraped = prometheus_client.Histogram(
            f"{_flat(name)}_seconds", description, map(_flat, keys), buckets=buckets, registry=self._counts
        )
        pushed = self._meter.create_histogram(
            name, "s", description, explicit_bucket_boundaries_advisory=buckets
        )
        return _recorder(
            keys, lambda labels: scraped.labels(*labels).observe, self._if_exported(pushed.record)
        )

    def counter(self, name: str, description: str, keys: Labels) -> Callable[[float, Labels], None]:
        """Returns the function that adds to it."""
        scraped = prometheus_client.Counter(_flat(name), description, map(_flat, keys), registry=self._counts)
        pushed = self._meter.create_counter(name, description=description)
        return _recorder(keys, lambda labels: scraped.labels(*labels).inc, self._if_exported(pushed.add))

    def _if_exported(self, push: Callable[..., None]) -> Callable[..., None] | None:
        return None if isinstance(self._meter, NoOpMeter) else push

    def add(self, reading: Reading) -> None:
        callbacks = [partial(_observations, reading)]
        if reading.only_rises:
            self._meter.create_observable_counter(reading.name, callbacks, description=reading.description)
        else:
            self._meter.create_observable_gauge(reading.name, callbacks, description=reading.description)
        self._readings.append(reading)

    def text(self) -> bytes:
        """What /metrics answers. Any thread may call it."""
        return prometheus_client.generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        if os.environ.get(_WORKERS_VARIABLE):
            own = {metric.name for metric in self._counts.collect()}  # vLLM may use the same folder
            summed = MultiProcessCollector(None).collect()  # type: ignore[no-untyped-call]
            yield from (metric for metric in summed if metric.name in own)
            yield from _of_all_workers()
        else:
            yield from self._counts.collect()
            yield from prometheus_client.REGISTRY.collect()  # this process's CPU, memory and open files
        for reading in self._readings:
            kind = CounterMetricFamily if reading.only_rises else GaugeMetricFamily
            family = kind(_flat(reading.name), reading.description, labels=reading.keys)
            for labels, value in reading.read():
                family.add_metric(labels, value)
            yield family


def _of_all_workers() -> Iterable[Metric]:
    """The `process_*` metrics of this worker and its siblings, as those of one process."""
    families: dict[str, Metric] = {}
    for worker in psutil.Process(os.getppid()).children():
        collector = prometheus_client.ProcessCollector(pid=partial(int, worker.pid), registry=None)
        for metric in collector.collect():
            if (total := families.setdefault(metric.name, metric)) is not metric:
                values = total.samples[0].value, metric.samples[0].value
                value = min(values) if "start_time" in metric.name else sum(values)
                total.samples = [total.samples[0]._replace(value=value)]
    return families.values()


def _recorder(
    keys: Labels, series_of: Callable[[Labels], Callable[[float], None]], push: Callable[..., None] | None
) -> Callable[[float, Labels], None]:
    known: dict[Labels, tuple[Callable[[float], None], dict[str, str]]] = {}

    def record(value: float, labels: Labels) -> None:
        if labels not in known:
            known[labels] = series_of(labels), _attributes(keys, labels)
        keep, attributes = known[labels]
        keep(value)
        if push:
            push(value, attributes)

    return record


def _observations(reading: Reading, _options: Any) -> list[Observation]:
    return [Observation(value, _attributes(reading.keys, labels)) for labels, value in reading.read()]


def _attributes(keys: Labels, labels: Labels) -> dict[str, str]:
    """An empty label is an absent one, as it is to Prometheus."""
    return {key: label for key, label in zip(keys, labels, strict=True) if label}


def _flat(name: str) -> str:
    return name.replace(".", "_")
