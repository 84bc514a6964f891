"""The attainment covers recent requests, and the counts cover all."""

from dpmesh._slo import Verdict
from dpmesh.scheduler._monitoring.attainment import WINDOW_S, Attainment
from dpmesh.v1.fleet_pb2 import SloStatus


def test_old_verdicts_leave_the_attainment_and_stay_in_the_counts():
    attainment = Attainment()

    def at(now, **verdicts):
        attainment.note({Verdict(name): count for name, count in verdicts.items()}, {}, now)
        attainment.fill(status := SloStatus())
        return status.attainment if status.HasField("attainment") else None, status.verdicts["refused"]

    assert at(0, refused=3) == (0, 3)
    assert at(100, met=1) == (0.25, 3)
    assert at(WINDOW_S + 1) == (1, 3)
    assert at(WINDOW_S + 101) == (None, 3)
