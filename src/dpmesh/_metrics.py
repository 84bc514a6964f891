"""Puts one metric family in Prometheus's text format, so that it can be joined with others of its name."""

from copy import copy
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from dpmesh.v1.replica_pb2 import MetricFamily


@dataclass
class _Alone(Collector):
    """A registry that holds one family."""

    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


def rendered(family: Metric) -> MetricFamily:
    empty = copy(family)
    empty.samples = []
    head, whole = generate_latest(_Alone(empty)), generate_latest(_Alone(family))
    return MetricFamily(name=family.name, head=head, samples=whole.removeprefix(head))
