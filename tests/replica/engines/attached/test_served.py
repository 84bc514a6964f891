"""A plain `vllm serve` on the timed executor, attached by `dpctl attach`, keeps the engines' contract."""

import asyncio
import socket
from contextlib import suppress

import psutil
import pytest

from tests.replica.engines.contract import CONTEXT, GREEDY, SLOTS, STEP_TOKENS, Contract, collect, ids
from tests.support.attached import attached_mesh
from tests.support.caller import COMPLETIONS
from tests.support.engines import BOOT_LIMIT_S, MODEL, TIMED_ENV, TIMED_FLAGS, timed_bin
from tests.support.processes import THIS_BIN, dpctl, error_line, running
from tests.support.waiting import until

pytestmark = pytest.mark.vllm
KEY = "the-servers-own-key"
LIMITS = ["--max-num-seqs", SLOTS, "--max-num-batched-tokens", STEP_TOKENS]


@pytest.fixture(scope="module")
def server():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    flags = [*TIMED_FLAGS, *LIMITS, "--max-model-len", CONTEXT, "--served-model-name", "m", "--api-key", KEY]
    command = [timed_bin() / "vllm", "serve", MODEL, *flags, "--host", "127.0.0.1", "--port", port]
    with running(*command, env={**TIMED_ENV, "TIMED_SPEED": "0.15"}) as process:
        process.expect("Application startup complete", BOOT_LIMIT_S)
        process.url = f"http://127.0.0.1:{port}"
        yield process


@pytest.fixture(scope="module")
def up(server):
    with attached_mesh([server.url], *LIMITS, env={"VLLM_API_KEY": KEY}) as up:
        yield up


class TestContract(Contract):
    shows_prefill_chunks = False

    async def test_logprobs_have_both_the_ids_and_the_text(self, caller):
        (*_, last) = await collect(
            caller.client.chat([{"role": "user", "content": "a"}], max_tokens=1, logprobs=2)
        )
        (position,) = last.outputs[0].logprobs
        assert (position.sampled.text, position.sampled.rank) == (last.outputs[0].text, 1)
        assert all(each.text and each.token_id for each in position.top)


def test_a_wrong_key_is_named_and_never_printed(server, up):
    result = dpctl("attach", server.url, "--scheduler", up.scheduler, env={"VLLM_API_KEY": "not-the-key"})
    assert "refuses the API key" in error_line(result)
    assert "not-the-key" not in result.stderr
    assert KEY not in up.output


async def test_killing_the_server_loses_no_request_that_had_no_answer_yet(server, up):
    async with up.calling() as caller:
        body = {"model": "m", "max_tokens": 1500, **GREEDY}
        asks = asyncio.gather(*(caller.json(COMPLETIONS, prompt=ids(9, n), **body) for n in range(SLOTS + 3)))
        await caller.until_queued(3)
        for process in server.family():
            with suppress(psutil.Error):
                process.kill()
        await until(lambda: "it will be attached as soon as it is well" in up.output)
        native = [THIS_BIN / "dpctl", "replica", "m", "--engine", "sim", "--sim-speed", 1000]
        with running(*native, "--scheduler", up.scheduler):
            assert [answer["usage"]["completion_tokens"] for answer in await asks] == [1500] * (SLOTS + 3)
