"""Kubernetes' own API server, Compose, systemd and ShellCheck accept the files, and refuse broken copies."""

import json
import secrets
import shutil
import socket
import subprocess
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest
import trustme

from tests.deploy.files import DEPLOY, MANIFESTS, SLURM_SCRIPT, UNITS, compose, objects, pods, validator
from tests.support.engines import require
from tests.support.processes import ROOT, THIS_BIN
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """For an API server with no nodes and no controllers."""
    folder, token = tmp_path_factory.mktemp("kube"), secrets.token_hex(16)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    authority = trustme.CA(key_type=trustme.KeyType.RSA)
    authority.cert_pem.write_to_path(folder / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "cert")
    authority.private_key_pem.write_to_path(folder / "key")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    store, peers = "unix://store:1", "unix://peers:1"  # sockets in the folder, which etcd names like ports
    etcd = [
        *(validator("etcd"), f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
        *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
        *(f"--initial-cluster=default={peers}", "--unsafe-no-fsync"),
    ]
    server = [
        *(validator("kube-apiserver"), f"--etcd-servers={store}", "--token-auth-file=tokens"),
        *("--bind-address=127.0.0.1", f"--secure-port={port}", "--advertise-address=127.0.0.1"),
        *("--tls-cert-file=cert", "--tls-private-key-file=cert", "--endpoint-reconciler-type=none"),
        *("--service-account-key-file=key", "--service-account-signing-key-file=key"),
        *("--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24"),
    ]

    def kubectl(*words, **options):
        access = [f"--server=https://127.0.0.1:{port}", "--certificate-authority=ca", f"--token={token}"]
        return run(validator("kubectl"), *access, *words, cwd=folder, env={"HOME": str(folder)}, **options)

    with ExitStack() as stack:
        for command in (etcd, server):
            stack.callback(stack.enter_context(subprocess.Popen(command, cwd=folder, env={})).kill)
        wait_until(lambda: not kubectl("get", "namespace", "default").returncode, limit_s=300)
        yield kubectl


APPLY = ["apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]


def test_kubernetes_accepts_the_manifests_and_the_pods_within_custom_resources(kubectl):
    items = []
    for each in (each for path in MANIFESTS for each in objects(path)):
        if each["apiVersion"].partition("/")[0] in ("ray.io", "keda.sh"):
            named = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}}
            items += [named | {"template": pod} for pod in pods(each)]
        else:
            items.append(each)
    applied = kubectl(*APPLY, "-f", "-", input="\n---\n".join(map(json.dumps, items)))
    assert applied.returncode == 0, applied.stderr
    assert applied.stdout.count("(server dry run)") == len(items) >= 10

    applied = kubectl(*APPLY, "-k", DEPLOY / "kubernetes")
    assert applied.returncode == 0, applied.stderr


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [("startupProbe", "startProbe", "unknown field"), ("name: shm, m", "name: other, m", "Not found")],
)
def test_kubernetes_refuses_a_mistake(kubectl, right, wrong, complaint):
    broken = (DEPLOY / "kubernetes" / "replicas.yaml").read_text().replace(right, wrong)
    assert complaint in kubectl(*APPLY, "-f", "-", input=broken).stderr


def test_compose_accepts_the_file(tmp_path):
    checked = compose()
    assert (checked.returncode, checked.stderr) == (0, "")
    (tmp_path / "broken.yaml").write_text((DEPLOY / "compose.yaml").read_text().replace("shm_size", "shm"))
    assert "'shm' not allowed" in compose(tmp_path / "broken.yaml").stderr


def test_systemd_accepts_the_units(tmp_path):
    analyze = require(Path(shutil.which("systemd-analyze") or "/usr/bin/systemd-analyze"))

    units = [*UNITS, *DEPLOY.glob("systemd/*.socket")]

    def complaints(*replacement):
        for unit in units:
            text = unit.read_text().replace("/opt/dpmesh/bin", str(THIS_BIN))  # the program must exist
            (tmp_path / unit.name).write_text(text.replace(*replacement))
        copies = [tmp_path / unit.name for unit in units]
        checked = run(analyze, "verify", "--recursive-errors=no", *copies)
        return checked.returncode, checked.stderr

    assert complaints("", "") == (0, "")
    assert "KillMod" in complaints("KillMode", "KillMod")[1]


def test_shellcheck_accepts_the_slurm_script():
    checked = run(validator("shellcheck"), SLURM_SCRIPT)
    assert checked.returncode == 0, checked.stdout


def test_the_images_are_given_all_that_the_wheel_is_built_from():
    lines = (DEPLOY / "Dockerfile.dockerignore").read_text().splitlines()
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {
        "pyproject.toml",
        settings["project"]["readme"],
        *settings["tool"]["hatch"]["build"]["only-include"],
    }
    assert {line[1:] for line in lines if line.startswith("!")} == needed
