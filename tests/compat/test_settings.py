"""Mesh files, key files and environment variables that were written for a release mean the same today."""

import json
import shutil

import pytest

from tests.compat.batches import FILES
from tests.compat.users import ENDLESS, SHORT, fetch, opened, printed, write_certificates
from tests.support.processes import THIS_BIN, dpctl, error_line, running

pytestmark = pytest.mark.slow
TOKEN = "a-token-for-these-tests"


class Site:
    """A folder with the stored files, and the credentials that they name."""

    def __init__(self, folder):
        self.folder = shutil.copytree(FILES, folder, dirs_exist_ok=True)
        self.tls = write_certificates(folder)
        (folder / "token").write_text(TOKEN)
        self.env = {f"DPCTL_TLS_{name.upper()}": f"{folder}/{name}.pem" for name in ("ca", "cert", "key")}
        self.env |= {"DPCTL_TLS_NAME": "mesh.test", "DPCTL_TOKEN": TOKEN}

    def up(self, file):
        command = ("env", "-C", self.folder, THIS_BIN / "dpctl", "up", "-f", file)
        return running(*command, env={"CUDA_VISIBLE_DEVICES": "0,1,2,3"})

    def show(self, *words):
        return printed(dpctl(*words, "-o", "json", env=self.env | {"DPCTL_SCHEDULER": self.scheduler}))

    def post(self, key, body, send=fetch, **headers):
        headers["authorization"] = f"Bearer {key}"
        return send(f"{self.url}/completions", {"model": "fixed", **body}, headers, self.tls)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    with site.up("mesh.yaml") as site.head:
        site.url, site.scheduler = site.head.expect(r"OpenAI API +(\S+)\n.*\n +Scheduler +(\S+)\n").groups()
        site.show("wait", "--ready", 2)
        yield site


def test_a_mesh_file_sets_the_models(site):
    listed = json.loads(fetch(f"{site.url}/models", None, {"x-api-key": TOKEN}, site.tls).text)["data"]
    lengths = {model["id"]: model["max_model_len"] for model in listed}
    assert lengths.items() >= {"fixed": 120_000, "org/second": 2048}.items()
    assert site.head.expect(r"starting fixed on (.*)")[1] == "GPU 1,2"
    (counts,) = site.show("scale", "org/second")
    assert (counts["min_replicas"], counts["max_replicas"], counts["scale_down_after_s"]) == (1, 3, 900)


def test_a_mesh_file_sets_the_servers(site):
    assert site.url.startswith("https://127.0.0.3:")
    assert site.scheduler.startswith("127.0.0.2:")
    assert (site.folder / "logs" / "scheduler.log").exists()
    assert site.post(TOKEN, SHORT, **{"content-length": str((1 << 20) + 1)}).status == 413
    without_certificate = site.env | {"DPCTL_TLS_CERT": "", "DPCTL_TLS_KEY": ""}
    assert dpctl("status", "--scheduler", site.scheduler, env=without_certificate).returncode == 1


def test_a_mesh_file_joins_a_host(site):
    file = site.folder / "joining.yaml"
    file.write_text(file.read_text().replace("127.0.0.2:7070", site.scheduler))
    with site.up(file.name):
        (replica,) = site.show("wait", "--model", "org/third")
        assert replica["address"].startswith("127.0.0.4:")


def test_a_key_file_sets_each_keys_tenant_and_priority(site):
    def treatment(key):
        reply = site.post(key, SHORT)
        assert reply.status == 200, reply.text
        attempt = site.show("explain", reply.headers["x-request-id"])[-1]
        return attempt["tenant"], attempt["batch"]

    assert treatment("sk-plain")[0].startswith("key-")
    expected = [("search", False), ("evals", True), ("commas", False), ("listed", False)]
    assert [treatment(f"sk-{tenant}") for tenant, _ in expected] == expected
    assert site.post("sk-absent", SHORT).status == 401


def test_a_key_file_limits_a_keys_open_requests(site):
    with site.post("sk-evals", ENDLESS, send=opened) as first:
        assert first.status == 200
        assert site.post("sk-evals", SHORT).status == 429


def test_the_variables_set_a_servers_credentials_and_log(tmp_path):
    site = Site(tmp_path)
    keys = {"DPCTL_API_KEYS": "sk-one tenant=a\nsk-two", "VLLM_API_KEY": "sk-vllm"}
    env = site.env | keys | {"DPCTL_TLS_MUTUAL": "1", "DPCTL_LOG_FORMAT": "json"}
    with running(THIS_BIN / "dpctl", "scheduler", "--listen", "127.0.0.1:0", env=env) as scheduler:
        line = json.loads(scheduler.expect(r"(.*listening on.*)\n")[1])
        assert line.keys() >= {"time", "level", "logger", "message"}

        def status(**changed):
            return dpctl("status", env=site.env | {"DPCTL_SCHEDULER": line["message"].split()[-1]} | changed)

        assert [status(DPCTL_TOKEN=key).returncode for key in (TOKEN, "sk-two", "sk-vllm")] == [0] * 3
        assert "the one given is wrong" in error_line(status(DPCTL_TOKEN="sk-absent"))
        assert status(DPCTL_TLS_CERT="", DPCTL_TLS_KEY="").returncode == 1, "DPCTL_TLS_MUTUAL was ignored"


@pytest.mark.parametrize(
    ("variable", "words"),
    [
        ("DPCTL_LOG_LEVEL", "scheduler --listen 127.0.0.1:0"),
        ("CUDA_VISIBLE_DEVICES", "up m --engine sim --gpus 0 --listen 127.0.0.1:0 --port 0 --grpc-port 0"),
        ("RAY_ADDRESS", "ray down"),
    ],
)
def test_a_variable_is_read(variable, words):
    assert "local" in error_line(dpctl(*words.split(), env={variable: "local"}))
