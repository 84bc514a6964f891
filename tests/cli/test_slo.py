"""An SLO's attainment, and that it cannot be met, show wherever an operator looks."""

import pytest

from dpmesh._cli import tables
from dpmesh._cli.commands.doctor.mesh import fleet_health
from dpmesh.client._health import Sight, judge
from dpmesh.client._overview import describe
from dpmesh.v1.monitor_pb2 import Overview
from tests.support.heartbeats import ready


def overview(**slo):
    model = {"model": "m", "replicas": 1, "ready_replicas": 1, "slo": {"share": 0.99, **slo}}
    return Overview(models=[model], replicas=[{"status": ready("a")}])


@pytest.mark.parametrize(
    ("stated", "requests", "health"), [(["share"], 20, "slow"), (["share"], 19, "ok"), ([], 20, "ok")]
)
def test_only_a_stated_slo_that_enough_requests_miss_spoils_the_health(stated, requests, health, capsys):
    seen = overview(stated=stated, recent_requests=requests, attainment=0.98999)
    tables.show_status(seen.models, judge(Sight(seen)), "table")
    assert capsys.readouterr().out.split()[-2:] == ["98.9%/99%", health]


def test_an_slo_that_cannot_be_met_is_a_warning_everywhere(capsys):
    seen = overview(unattainable="each token takes 6 ms")
    tables.show_status(seen.models, judge(Sight(seen)), "table")
    tables.show_slo("m", seen.models[0].slo, "table")
    assert capsys.readouterr().err.count("each token takes 6 ms") == 2
    (finding,), (warning,) = fleet_health(seen), describe(Sight(seen))["warnings"]
    assert finding.detail == warning == "even an idle replica of m misses the SLO: each token takes 6 ms"
