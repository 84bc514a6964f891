"""Each tenant's usage, and each key's quota of tokens."""

import asyncio
import json
from collections import Counter
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh import MeshError
from dpmesh._errors import retry_after_s
from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate, digest
from dpmesh.client._shim.counters import SharedCounters, cell_files
from dpmesh.client._shim.usage import TokenQuota
from dpmesh.replica._serving.usage import stated_usage
from dpmesh.v1.inference_pb2 import GenerateRequest, Usage
from dpmesh.v1.operations_pb2 import ApiKey, UsageRequest
from dpmesh.v1.operations_pb2_grpc import ShimStub
from tests.support.caller import COMPLETIONS
from tests.support.local import FAST
from tests.support.processes import dpctl
from tests.support.waiting import until


def keyed(**options):
    keys = [ApiKey(digest=digest(name), tenant=name, max_requests=99, **options) for name in ("ana", "ben")]
    return Gate(Credentials("token"), keys)


async def totals(caller):
    tenants = (await ShimStub(caller.channel).GetUsage(UsageRequest())).tenants
    return {t.tenant: (t.requests, t.prompt_tokens, t.cached_tokens, t.output_tokens) for t in tenants}


@pytest.mark.slow
async def test_totals_are_the_sum_of_the_replies_usage_through_a_failover(mesh):
    admin, sums = await mesh.start("--sim-speed", 2, replicas=2, gate=keyed()), Counter()

    async def ask(caller, number):
        body = {"prompt": "Once upon a time " * 40 + str(number), "max_tokens": 300 + number}
        if number % 3 == 0:
            usage = (await caller.json(COMPLETIONS, **body))["usage"]
        elif number % 3 == 1:
            usage = (await caller.events(COMPLETIONS, **body, stream_options={"include_usage": True}))[-2][
                "usage"
            ]
        else:
            request = GenerateRequest(text=body["prompt"], sampling={"max_tokens": body["max_tokens"]})
            typed = [response async for response in caller.stub.Generate(request)][-1].usage
            usage = {"prompt_tokens": typed.prompt_tokens, "completion_tokens": typed.completion_tokens}
            usage["prompt_tokens_details"] = {"cached_tokens": typed.cached_tokens}
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        sums.update(
            requests=1, prompt=usage["prompt_tokens"], cached=cached, output=usage["completion_tokens"]
        )

    async with mesh.calling("ana") as ana, mesh.calling("ben") as ben:
        silent = [ben.events(COMPLETIONS, prompt=[number] * 50, max_tokens=300) for number in range(6)]
        answers = asyncio.gather(*(ask(ana, number) for number in range(12)), *silent)
        await until(lambda: all(r.engine.load().decoded_tokens > 100 for r in mesh.replicas))
        assert mesh.replicas[0].engine.load().running
        await mesh.replicas[0].kill()
        await answers
        assert (await ana.post(COMPLETIONS, prompt="a", temperature=-1)).status == 400
    assert sums["cached"]
    assert await totals(admin) == {"ana": tuple(sums.values()), "ben": (6, 300, 0, 1800)}

    metrics = await (await admin.http.get(f"{admin.url}/metrics")).text()
    assert 'dpmesh_tenant_output_tokens_total{tenant="ben"} 1800.0' in metrics
    shown = await asyncio.to_thread(
        dpctl, "usage", mesh.shim.grpc, "-o", "json", env={"DPCTL_TOKEN": "token"}
    )
    ben_row = {
        "tenant": "ben",
        "requests": 6,
        "prompt_tokens": 300,
        "cached_tokens": 0,
        "output_tokens": 1800,
    }
    assert json.loads(shown.stdout)[1] == ben_row


async def test_tenants_past_the_limit_share_one_label(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.client._shim.usage.MAX_TENANT_LABELS", 2)
    caller = await mesh.start(*FAST)
    for tenant in ("a", 'b"}', "c", "d", "a"):
        asked = {"json": {"prompt": "a", "max_tokens": 1}, "headers": {"x-dpmesh-tenant": tenant}}
        await (await caller.http.post(caller.url + COMPLETIONS, **asked)).read()
    assert {name: counts[0] for name, counts in (await totals(caller)).items()} == {
        "a": 2,
        'b"}': 1,
        "_OTHER": 2,
    }


async def test_a_key_over_its_quota_is_told_how_long_to_wait(mesh):
    await mesh.start(*FAST, gate=keyed(tokens_per_minute=60))
    async with mesh.calling("ana") as ana, mesh.calling("ben") as ben:
        assert (await ana.post(COMPLETIONS, prompt=[1] * 500, temperature=-1)).status == 400  # costs nothing
        await ana.json(COMPLETIONS, prompt=[1] * 160, max_tokens=200)
        async with ana.post(COMPLETIONS, prompt="a") as refused:
            assert (refused.status, (await refused.json())["error"]["code"]) == (429, "too_many_requests")
            assert 200 < int(refused.headers["retry-after"]) <= 300
        async with ben.post(COMPLETIONS, prompt=[1], max_tokens=100_000, stream=True) as abandoned:
            for _ in range(2 * 300):
                await abandoned.content.readline()

        async def is_charged_for_what_it_read():
            return (await ben.post(COMPLETIONS, prompt="a", temperature=-1)).status == 429

        await until(is_charged_for_what_it_read)
        with pytest.raises(MeshError, match="works only on a shim"):
            await ana.text("Once")


@given(
    st.integers(60, 10**6), st.lists(st.tuples(st.integers(0, 1), st.integers(0, 30), st.integers(1, 10**5)))
)
def test_workers_together_let_a_key_use_its_quota_and_no_more(quota, arrivals):
    key, now_s, used = ApiKey(digest=digest("key"), tokens_per_minute=quota), 0, 0
    with cell_files(2) as files, patch("time.time_ns", lambda: (10**9 + now_s) * 10**9):
        workers = [TokenQuota(SharedCounters(files, index)) for index in range(2)]
        for worker, pause_s, tokens in arrivals:
            now_s += pause_s
            try:
                workers[worker].take(key, tokens)
            except MeshError as error:
                now_s += retry_after_s(error)
                workers[1 - worker].take(key, tokens)
            assert used <= quota * (1 + now_s / 60) + len(arrivals)
            used += tokens


@pytest.mark.parametrize(
    ("body", "counts"),
    [
        (b'{"usage":{"prompt_tokens":9,"completion_tokens":4,"prompt_tokens_details":null}}', (9, 2, 4)),
        (
            b'{"usage":{"input_tokens":9,"output_tokens":4,"input_tokens_details":{"cached_tokens":8}}}',
            (9, 8, 4),
        ),
        (b'{"usage":{"input_tokens":1,"output_tokens":4,"cache_read_input_tokens":8}}', (9, 8, 4)),
        (b'{"text":"a","usage":{"type":"duration","seconds":3}}', (7, 2, 5)),
        (b'{"tools":[{"properties":{"usage":{"input_tokens":{"type":"string"}}}}],"usage":null}', (7, 2, 5)),
    ],
)
def test_usage_is_read_in_each_apis_words(body, counts):
    found = stated_usage(body, Usage(prompt_tokens=7, cached_tokens=2, completion_tokens=5))
    assert (found.prompt_tokens, found.cached_tokens, found.completion_tokens) == counts
