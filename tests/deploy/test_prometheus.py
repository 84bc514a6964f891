"""The files in deploy/monitoring, against a real Prometheus and promtool."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from dpmesh._errors import MeshError
from dpmesh.replica._engines.engine import EngineSpec
from dpmesh.v1.error_pb2 import INTERNAL
from dpmesh.v1.inference_pb2 import GenerateRequest
from tests.support.caller import COMPLETIONS
from tests.support.heartbeats import HOSTILE, KEY, closed, crashed, posing
from tests.support.local import FAST
from tests.support.processes import ROOT
from tests.support.prometheus import program, prometheus
from tests.support.scripted import ScriptedEngine
from tests.support.waiting import until

pytestmark = pytest.mark.slow
FILES = ROOT / "deploy" / "monitoring"
RULES = yaml.safe_load((FILES / "alerts.yml").read_text())["groups"][0]["rules"]
GRAFANA = json.loads((FILES / "grafana.json").read_text())
PANELS = [target for panel in GRAFANA["panels"] for target in panel["targets"]]


def promtool(*words, **options):
    result = subprocess.run([program("promtool"), *words], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def config(tmp_path):
    shutil.copytree(FILES, tmp_path, dirs_exist_ok=True)
    (tmp_path / "api-key").write_text(f"{KEY}\n")
    return tmp_path / "prometheus.yml"


def selectors(query):
    """Each metric in a query, with the labels that it is selected by."""
    bare = re.sub(r'"[^"]*"|\[[^\]]*\]|\b(by|on) \([^)]*\)', "", query)
    found = re.findall(r"\b([a-z_]\w*)\b(?!\s*\()(?:\{([^}]*)\})?", bare)
    return [
        (name, re.findall(r"\w+", labels)) for name, labels in found if name not in ("and", "or", "unless")
    ]


async def test_prometheus_scrapes_the_mesh_and_has_all_that_the_dashboard_and_rules_ask_for(
    mesh, config, monkeypatch
):
    async def fail_or_measure(request, reply):
        if request.path != "/metrics":
            raise MeshError(INTERNAL, "a fault")
        reply.start(200, "text/plain; version=0.0.4")
        reply.write(b"vllm:num_requests_running 7\n", last=True)

    caller = await mesh.start(*FAST, gate=closed())
    moving = caller.stub.Generate(GenerateRequest(model="m", text="Once", sampling={"max_tokens": 30_000}))
    first = (await moving.read()).replica_id
    second = await mesh.add_replica(*FAST)
    await caller.client.drain(first, now=True)
    await until(lambda: second.engine.load().running)
    moving.cancel()
    monkeypatch.setattr(
        "tests.support.local.EngineSpec", lambda _, *args, **more: EngineSpec("vllm", *args, **more)
    )
    other = await mesh.add_replica(open_engine=ScriptedEngine(fail_or_measure).open)
    config.write_text(config.read_text().replace("127.0.0.1:8000", str(mesh.shim.http)).replace("15s", "1s"))
    promtool("check", "config", config)

    async def until_an_attempt_fails():
        await caller.events(COMPLETIONS, model="m", prompt=f"{len(attempts)}", max_tokens=2)
        async with caller.http.get(f"{caller.url}/metrics") as response:
            attempts.append(await response.text())
        return 'reason="internal"' in attempts[-1]

    attempts = []
    await until(until_an_attempt_fails)
    await caller.client.drain(other.id)
    assert [r async for r in caller.stub.Generate(GenerateRequest(model="m", text="Once"))]
    async with caller.post(COMPLETIONS, model="absent", prompt="Once") as response:
        assert response.status == 404

    async with prometheus(config) as query:
        async with posing(mesh, [crashed("b", "boom", model=HOSTILE)]):
            (engine,) = await until(lambda: query("vllm:num_requests_running"))
            assert engine["metric"]["replica"] == other.id
            async with caller.http.get(f"{caller.url}/replicas/targets") as response:
                assert [target["labels"]["replica"] for target in await response.json()] == [other.id]
            (broken,) = await until(lambda: query('dpmesh_replica_state{state="crash_loop"}'))
            assert broken["metric"]["model"] == HOSTILE

            expressions = [source["expr"] for source in (*PANELS, *RULES)]
            for expression in expressions:
                found_labels = set()
                for name, labels in selectors(expression):
                    series = await until(lambda name=name: query(name))
                    own = {key for one in series for key in one["metric"]}
                    assert set(labels) <= own, expression
                    found_labels |= own
                grouped = re.findall(r"\w+", " ".join(re.findall(r"\bby \(([^)]*)\)", expression)))
                assert {"__name__", *grouped} <= found_labels, expression
            for target in PANELS:
                drawn = await until(lambda target=target: query(target["expr"]))
                assert (
                    set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= drawn[0]["metric"].keys()
                )
            models = re.fullmatch(r"label_values\((\w+), model\)", GRAFANA["templating"]["list"][1]["query"])
            await until(lambda: query(f'{models[1]}{{model="m"}}'))


HEALTHY = {
    'up{job="dpmesh"}': "1x45",
    "dpmesh_scheduler_up": "1x45",
    'dpmesh_model_replicas{model="m"}': "2x45",
    'dpmesh_model_ready_replicas{model="m"}': "2x45",
    'dpmesh_model_wanted_replicas{model="m"}': "2x45",
    'dpmesh_model_queued_requests{model="m"}': "0x35 9x2 0x6",
    'dpmesh_replica_restarts{model="m", replica="r"}': "0x30 1x14",
    'dpmesh_request_duration_seconds_count{outcome="ok"}': "0+1000x45",
    'dpmesh_request_duration_seconds_count{outcome="invalid_request"}': "0+500x45",
    'dpmesh_slo_share{model="m"}': "0.9x45",
    'dpmesh_slo_requests_total{model="m", verdict="met"}': "0+100x45",
    'dpmesh_slo_requests_total{model="m", verdict="refused"}': "0+10x45",
    'dpmesh_slo_share{model="quiet"}': "0.9x45",
    'dpmesh_slo_requests_total{model="quiet", verdict="met"}': "0x45",
    'dpmesh_slo_requests_total{model="quiet", verdict="missed_ttft"}': "0+1x45",
    'gen_ai_server_time_to_first_token_seconds_bucket{le="1"}': "0+100x45",
    'gen_ai_server_time_to_first_token_seconds_bucket{le="10"}': "0+100x45",
    'gen_ai_server_time_to_first_token_seconds_bucket{le="+Inf"}': "0+100x45",
}
GONE = "2x30 stale"
TROUBLES = {
    "DpmeshShimDown": {'up{job="dpmesh"}': "0x45"},
    "DpmeshSchedulerAway": {
        'dpmesh_problem{reason="scheduler_unheard"}': "1x45",
        "dpmesh_scheduler_up": "0x45",
        'dpmesh_model_replicas{model="m"}': GONE,
    },
    "DpmeshShimCutOff": {'dpmesh_problem{reason="no_replica_reached"}': "1x45"},
    "DpmeshReplicaLost": {'dpmesh_problem{reason="replica_lost"}': "1x45"},
    "DpmeshMixedWeights": {'dpmesh_problem{reason="mixed_weights"}': "1x45"},
    "DpmeshNoReadyReplica": {'dpmesh_problem{reason="no_ready_replica"}': "1x45"},
    "DpmeshModelGone": {
        'dpmesh_model_replicas{model="m"}': GONE,
        'dpmesh_model_ready_replicas{model="m"}': GONE,
    },
    "DpmeshReplicaBroken": {'dpmesh_problem{reason="replica_broken"}': "1 stale " * 22},
    "DpmeshReplicaKeepsRestarting": {'dpmesh_replica_restarts{model="m", replica="r"}': "0x30 1 2 3x12"},
    "DpmeshTooFewReplicas": {'dpmesh_model_wanted_replicas{model="m"}': "3x45"},
    "DpmeshQueueDoesNotEmpty": {'dpmesh_model_queued_requests{model="m"}': "1x45"},
    "DpmeshRequestsFail": {'dpmesh_request_duration_seconds_count{outcome="queue_full"}': "0+50x45"},
    "DpmeshSloMissed": {'dpmesh_slo_requests_total{model="m", verdict="refused"}': "0+12x45"},
    "DpmeshSloUnattainable": {'dpmesh_problem{reason="slo_unattainable"}': "1x45"},
    "DpmeshSlowFirstToken": {'gen_ai_server_time_to_first_token_seconds_bucket{le="1"}': "0+50x45"},
}


def test_each_reason_that_a_rule_names_is_one_that_the_verdict_gives():
    named = set(re.findall(r'dpmesh_problem\{reason="(\w+)"', (FILES / "alerts.yml").read_text()))
    assert named <= set(re.findall(r'\("(\w+)", ', (ROOT / "client" / "_health.py").read_text()))
    assert named


def test_promtool_accepts_the_rules_and_each_fires_for_its_own_trouble_alone(config):
    promtool("check", "rules", FILES / "alerts.yml")
    assert TROUBLES.keys() == {rule["alert"] for rule in RULES}
    cases = [
        {
            "interval": "1m",
            "input_series": [
                {"series": key, "values": text.strip()} for key, text in (HEALTHY | trouble).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "40m",
                    "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1}] if name else [],
                }
            ],
        }
        for name, trouble in {"": {}, **TROUBLES}.items()
    ]
    (config.parent / "cases.yml").write_text(yaml.safe_dump({"rule_files": ["alerts.yml"], "tests": cases}))
    promtool("test", "rules", config.parent / "cases.yml")
