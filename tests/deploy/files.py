"""Reads the files in deploy/, each as its own engine would."""

import json
import re
import shlex
import subprocess

import yaml

from tests.support.engines import require
from tests.support.processes import ROOT

DEPLOY = ROOT / "deploy"
MANIFESTS = sorted({*DEPLOY.glob("kube*/*.yaml")} - {DEPLOY / "kubernetes" / "kustomization.yaml"})
UNITS = sorted(DEPLOY.glob("systemd/*.service"))
SLURM_SCRIPT = DEPLOY / "slurm" / "batch.sbatch"


def validator(name):
    return require(ROOT / ".venv" / "validators" / "bin" / name)


def objects(path):
    return list(yaml.safe_load_all(path.read_text()))


def pods(value):
    """Every pod template within, at any depth."""
    if isinstance(value, dict) and "containers" in value.get("spec", ()):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from pods(inner)


def containers(pod):
    return [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]


def compose(path=DEPLOY / "compose.yaml"):
    command = [validator("docker-compose"), "-f", path, "config", "--format", "json"]
    return subprocess.run(command, env={"DPCTL_TOKEN": "secret"}, capture_output=True, text=True)


def unit_settings(path):
    return dict(re.findall(r"^(\w+)=(.*)", path.read_text().replace("\\\n", " "), re.M))


def commands(path):
    """The arguments of each `dpctl` command that the file runs."""
    if path in MANIFESTS:
        lines = [each.get("command", []) for pod in pods(objects(path)) for each in containers(pod)]
        lines += [shlex.split(each.get("spec", {}).get("entrypoint", "")) for each in objects(path)]
    elif path in UNITS:
        values = unit_settings(DEPLOY / "systemd" / "dpmesh.env") | {
            "CREDENTIALS_DIRECTORY": "/run/credentials"
        }
        line = re.sub(r"\$\{?(\w+)\}?", lambda name: values[name[1]], unit_settings(path)["ExecStart"])
        lines = [shlex.split(line.removeprefix("/opt/dpmesh/bin/"))]
    elif path.name == "compose.yaml":
        services = json.loads(compose().stdout)["services"].values()
        lines = [["dpctl", *service["command"]] for service in services]  # the images' entry point
        lines += [service["healthcheck"]["test"][1:] for service in services if "healthcheck" in service]
    elif path == SLURM_SCRIPT:
        values = {"port": "7070", "DPCTL_SCHEDULER": "node1:7070", "@": "--enforce-eager"}
        text = re.sub(r"\$(\w+|@)", lambda name: values.get(name[1], name[1]), path.read_text())
        lines = map(shlex.split, re.findall(r"^ *(dpctl [^&\n]*)", text, re.M))
    else:
        lines = []
    return [line[1:] for line in lines if line[:1] == ["dpctl"]]
