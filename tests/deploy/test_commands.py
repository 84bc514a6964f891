"""Each `dpctl` command in deploy/ passes the real parser, and agrees with the settings around it."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dpmesh._cli.arguments import parse
from dpmesh._net.address import parse_schedulers
from tests.deploy.files import (
    DEPLOY,
    MANIFESTS,
    UNITS,
    commands,
    compose,
    containers,
    objects,
    pods,
    unit_settings,
)
from tests.support.processes import sim_up
from tests.support.waiting import until

FILES = [path for path in sorted(DEPLOY.rglob("*")) if path.is_file() and "monitoring" not in path.parts]
ENGINE_FLAGS = {"--max-model-len", "--enforce-eager"}  # or a misspelt flag of dpctl's would pass for one


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_every_command_is_found_and_parses(path):
    found = commands(path)
    written = re.findall(r"^[^#\n]*\bdpctl(?:, | )[a-z]", path.read_text(), re.M)
    assert len(found) >= len(written)
    for words in found:
        flags = getattr(parse(words), "engine_flags", [])
        assert {word for word in flags if word.startswith("-")} <= ENGINE_FLAGS


def test_probes_ask_the_port_that_is_served_and_pods_outlast_their_drain():
    checked = 0
    for pod in pods([objects(path) for path in MANIFESTS]):
        for container in filter(lambda each: "command" in each, containers(pod)):
            args = parse(container["command"][1:])
            host, port = (args.host, args.grpc_port) if hasattr(args, "host") else args.listen
            assert host == "0.0.0.0"
            assert {value["grpc"]["port"] for key, value in container.items() if "Probe" in key} == {port}
            pause_s = container.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
            grace_s = pod["spec"].get("terminationGracePeriodSeconds", 30)
            assert pause_s + getattr(args, "drain_timeout", 0) < grace_s
            (token,) = [each for each in container["env"] if each["name"] == "DPCTL_TOKEN"]
            assert "secretKeyRef" in token["valueFrom"]
            checked += 1
    assert checked == 5


def test_units_and_compose_services_outlast_their_drain():
    for path in UNITS:
        (words,) = commands(path)
        assert getattr(parse(words), "drain_timeout", 0) < int(unit_settings(path).get("TimeoutStopSec", 90))
    for service in json.loads(compose().stdout)["services"].values():
        minutes, seconds = re.fullmatch(r"(?:(\d+)m)?(\d+)s", service["stop_grace_period"]).groups(0)
        assert getattr(parse(service["command"]), "drain_timeout", 0) < 60 * int(minutes) + int(seconds)


def test_each_part_is_told_of_two_schedulers_that_the_files_run():
    kubernetes = [each for path in MANIFESTS for each in objects(path)]
    services = {each["metadata"]["name"] for each in kubernetes if each["kind"] == "Service"}
    variables = [each for pod in pods(kubernetes) for part in containers(pod) for each in part.get("env", ())]
    (listed,) = {each["value"] for each in variables if each["name"] == "DPCTL_SCHEDULER"}
    assert len({address.host for address in parse_schedulers(listed)} & services) == 2

    services = json.loads(compose().stdout)["services"]
    joined = parse(services["replicas"]["command"]).join
    assert [services[address.host]["command"][0] for address in joined] == ["scheduler"] * 2
    assert services["shim"]["environment"]["DPCTL_SCHEDULER"] == str(joined)


def test_each_supervisor_keeps_its_state_where_a_restart_finds_it():
    replicas = json.loads(compose().stdout)["services"]["replicas"]
    assert parse(replicas["command"]).state_dir in [volume["target"] for volume in replicas["volumes"]]
    unit = DEPLOY / "systemd" / "dpmesh-replicas.service"
    assert parse(commands(unit)[0]).state_dir.startswith(f"%S/{unit_settings(unit)['StateDirectory']}/")
    ray = DEPLOY / "kuberay" / "cluster.yaml"
    (head,) = containers(objects(ray)[0]["spec"]["headGroupSpec"]["template"])
    assert parse(commands(ray)[0]).state_dir in [mount["mountPath"] for mount in head["volumeMounts"]]


def test_the_ray_cluster_can_reach_both_zero_and_the_most_replicas():
    path = DEPLOY / "kuberay" / "cluster.yaml"
    cluster, (words,) = objects(path)[0]["spec"], commands(path)
    args, (workers,) = parse(words), cluster["workerGroupSpecs"]
    assert (workers["minReplicas"], workers["maxReplicas"]) == (0, args.max_replicas)
    assert args.min_replicas == 0
    (head,) = containers(cluster["headGroupSpec"]["template"])
    assert {args.port, args.grpc_port} <= {port["containerPort"] for port in head["ports"]}
    assert f"RAY_VERSION={cluster['rayVersion']}\n" in (DEPLOY / "Dockerfile").read_text()


@pytest.mark.slow
async def test_keda_scales_the_replicas_on_a_series_that_the_shim_exports():
    (scaled,) = objects(DEPLOY / "kubernetes" / "keda.yaml")
    replicas = DEPLOY / "kubernetes" / "replicas.yaml"
    assert scaled["spec"]["scaleTargetRef"]["name"] == objects(replicas)[0]["metadata"]["name"]
    query = scaled["spec"]["triggers"][0]["metadata"]["query"]
    name, model = re.fullmatch(r'max\((\w+)\{model="(.*)"\}\)', query).groups()
    assert model == parse(commands(replicas)[0]).model

    with sim_up("--name", model) as up:
        async with up.calling() as caller:

            async def exported():
                async with caller.http.get(f"{up.url}/metrics") as reply:
                    families = text_string_to_metric_families(await reply.text())
                samples = [sample for family in families for sample in family.samples if sample.name == name]
                return [(sample.labels["model"], sample.value) for sample in samples] == [(model, 1)]

            await until(exported)


def test_every_image_is_a_target_of_the_dockerfile():
    targets = set(re.findall(r"^FROM \S+ AS (\S+)", (DEPLOY / "Dockerfile").read_text(), re.M))
    text = "".join(path.read_text() for path in [*MANIFESTS, DEPLOY / "compose.yaml"])
    assert set(re.findall(r"(?:image: \S*dpmesh:|target: )([\w-]+)", text)) == targets - {"wheel"}
