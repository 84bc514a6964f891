"""What `doctor`, `explain`, `replicas` and `top` say of shared KV and of roles."""

import pytest

from dpmesh._cli import tables
from dpmesh._cli.commands import explain
from dpmesh._cli.commands.doctor.sharing import kv_sharing
from dpmesh.v1.explain_pb2 import Attempt
from dpmesh.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL
from dpmesh.v1.lease_pb2 import MOVE_REASON_HAND_OVER
from tests.cli.test_top import lines_of, screen_of
from tests.support.heartbeats import crashed, ready


def sharing(name, address="127.0.0.1:5", kv_format=1, role=0, **more):
    replica = ready(name, **more)
    replica.info.role = role
    replica.info.capacity.kv_address, replica.info.capacity.kv_format = address, kv_format
    return replica


@pytest.mark.parametrize(
    ("other", "role", "found"),
    [
        (sharing("b", "[::1]:5"), ROLE_PREFILL, {}),
        (sharing("b", role=ROLE_DECODE), ROLE_PREFILL, {}),
        (sharing("b", kv_format=2, model="other"), 0, {}),
        (crashed("b", "boom"), 0, {}),
        (sharing("b", "192.0.2.1:5"), 0, {"kv-ports": "192.0.2.1:5"}),
        (sharing("b", kv_format=2), 0, {"kv-format": "a and b differ"}),
        (ready("b"), 0, {"kv-format": "b shares none"}),
        (sharing("b", role=ROLE_DECODE), ROLE_DECODE, {"roles": "has the role prefill"}),
        (sharing("b", role=ROLE_PREFILL), ROLE_PREFILL, {"roles": "has the role decode"}),
        (sharing("b", role=ROLE_DECODE), 0, {"roles": "has the role prefill"}),
        (sharing("b", role=ROLE_PREFILL), 0, {}),
    ],
)
def test_doctor(other, role, found):
    findings = list(kv_sharing([sharing("a", role=role), other]))
    assert [each.check for each in findings] == list(found)
    assert all(found[each.check] in each.detail for each in findings)


def test_explain_tells_a_hand_over_and_where_its_kv_came_from(capsys):
    plan = {"replica_id": "b", "peer_id": "a", "peer_tokens": 640, "fetch_s": 0.01}
    counts = {"cached_tokens": 900, "host_tokens": 200, "peer_tokens": 600, "fetch_s": 0.02}
    explain._show(Attempt(move=MOVE_REASON_HAND_OVER, first_token_s=1, candidates=[plan], **counts), False)
    text = capsys.readouterr().out
    assert "was only to prefill it" in text
    assert "100 tokens on the GPU; 200 from host memory and 600 from a, in 20 ms" in text
    assert text.endswith("640 from a in 10 ms\n")
    assert explain._row(Attempt(move=99))["move"] == "99"


def test_the_tables_gain_columns_only_for_a_fleet_that_needs_them(capsys):
    fleet = [sharing("a", role=ROLE_DECODE, cached_tokens=10, host_tokens=3, peer_tokens=2), ready("b")]
    rows = [line.split() for line in lines_of(screen_of(fleet), 120, 24)]
    row = dict(zip(*(row for row in rows if row[:1] in (["REPLICA"], ["a"])), strict=True))
    assert (row["ROLE"], row["GPU/HOST/PEER"]) == ("decode", "50/30/20%")
    assert not {"ROLE", "GPU/HOST/PEER"} & set(" ".join(lines_of(screen_of(fleet[1:]), 120, 24)).split())
    for shown in (fleet, fleet[1:]):
        tables.show_replicas(shown, "table")
        assert ("ROLE" in capsys.readouterr().out) == (shown is fleet)
