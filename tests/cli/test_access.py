"""Tokens and keys, as operators give them."""

import asyncio
import stat
from functools import partial

import grpc
import pytest

from dpmesh._cli import access
from dpmesh._cli.arguments import parse
from dpmesh._errors import UsageError
from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate, digest
from dpmesh._net.keys import key_lines
from dpmesh._net.transport import channel
from dpmesh._tasks import background
from dpmesh.v1.inference_pb2 import GenerateRequest
from dpmesh.v1.inference_pb2_grpc import InferenceStub
from tests.support.caller import COMPLETIONS
from tests.support.processes import dpctl, error_line, sim_up
from tests.support.waiting import until

CLEAN = "sk-one\nsk-two== tenant=ana priority=batch max-requests=5\n"


def gate(tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    args = parse(["shim", "--api-key-file", str(tmp_path / "keys"), "--token-file", str(tmp_path / "token")])
    credentials = access.credentials(args)
    return Gate(credentials, access.keys(args, credentials).value.keys)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "# Keys\n\n  sk-one,,\n;;\nsk-two==;Tenant=ana;PRIORITY=Batch;max_requests=5",
        CLEAN.replace(" ", "\t"),
        CLEAN + CLEAN,
    ],
)
def test_a_key_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    found = gate(tmp_path, saved.encode())
    assert found.credentials.token == "secret"
    assert found.keys == gate(tmp_path, CLEAN.encode()).keys
    key = found.keys[digest("sk-two==")]
    assert (key.tenant, key.batch_only, key.max_requests) == ("ana", True, 5)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"Our API keys\nsk-one", "line 1: after the key, write only"),
        (b"sk-one\nsk-two sk-three", "line 2: after the key, write only"),
        (b"tenant=ana sk-one", "the key must come first"),
        (b"sk-one priority=high", "interactive or batch"),
        (b"sk-one max-requests=0", "whole number"),
        (b"sk-one\nsk-one tenant=b", "given before"),
        (b"secret", "must differ from the mesh token"),
        (b"\n", "holds no key"),
        (CLEAN.encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_bad_key_file_is_explained_without_quoting_a_key(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause) as failure:
        gate(tmp_path, content)
    assert "sk-" not in str(failure.value)


@pytest.mark.slow
async def test_an_api_key_alone_closes_every_door_and_its_owner_still_has_dpctl():
    with sim_up("--api-key", "sk-one", "--sim-speed", 9) as up:
        (saved,) = up.folder.glob("dpmesh/token-*")
        assert stat.S_IMODE(saved.stat().st_mode) == 0o600
        assert len(up.replicas()) == 1
        stranger = ["--scheduler", up.scheduler]
        assert "none was given" in error_line(dpctl("replicas", "list", *stranger))
        assert dpctl("generate", "Once", "--max-tokens", 1, "--api-key", "sk-one", *stranger).returncode == 0
        for key, status in [("sk-one", 200), (None, 401)]:
            async with up.calling(key) as caller, caller.post(COMPLETIONS, prompt="Once") as response:
                assert response.status == status
        children = [" ".join(process.cmdline()) for process in up.family() if process.pid != up.popen.pid]
        for secret in ("sk-one", saved.read_text()):
            assert secret not in up.output + up.logs() + str(children)
        up.interrupt()
        assert not saved.exists()


@pytest.mark.slow
async def test_keys_rotate_under_load_and_a_typo_costs_nothing(tmp_path):
    others = [f"sk-{number:048}" for number in range(5000)]

    def save(*keys):
        (tmp_path / "keys").write_text("\n".join([*others, *keys]))

    save("old")
    with sim_up("--api-key-file", tmp_path / "keys", "--sim-speed", 50, env={"DPCTL_TOKEN": "secret"}) as up:
        async with up.calling() as caller:
            in_use, statuses = "old", []

            async def status(key):
                asked = {"json": {"prompt": "Once", "max_tokens": 1}, "headers": {"x-api-key": key}}
                async with caller.http.post(up.url + COMPLETIONS, **asked) as response:
                    return response.status

            async def load():
                while True:
                    statuses.append(await status(in_use))
                    await asyncio.sleep(0.01)

            async def gets(key, wanted):
                return await status(key) == wanted

            async with background(load()):
                save("old", "new")
                await until(partial(gets, "new", 200))
                in_use = "new"
                save("new tenat=ana")
                await asyncio.to_thread(
                    up.expect, "old contents stay in use: .*keys, line 5001: after the key"
                )
                up.part("scheduler").kill()
                await asyncio.to_thread(up.expect, "scheduler: ready after")
                assert await status("old") == 200
                save("new")
                await until(partial(gets, "old", 401))
            assert set(statuses) == {200}
            (replica,) = up.replicas()

            async def is_revoked_on_the_replica():
                async with channel(replica["address"], Credentials("old")) as direct:
                    call = InferenceStub(direct).Generate(
                        GenerateRequest(text="a", sampling={"max_tokens": 1})
                    )
                    async with background(anext(aiter(call))) as reading:
                        await asyncio.wait([reading])
                        return reading.exception() and await call.code() == grpc.StatusCode.UNAUTHENTICATED

            await until(is_revoked_on_the_replica)


def test_as_in_vllm_the_flag_overrides_its_variable(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "from-the-variable")
    assert list(key_lines([]).values()) == ["from-the-variable"]
    assert list(key_lines(["from-the-flag"]).values()) == ["from-the-flag"]
