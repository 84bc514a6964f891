"""Two ranks of vLLM on a tiny MoE model. It takes minutes, so pytest runs it only when given its name."""

import asyncio
import json
import os
import signal
import subprocess

from tests.replica.engines.contract import GREEDY, collect
from tests.replica.engines.vllm import tiny
from tests.support import engines
from tests.support.processes import ROOT, environment, starting_up

PROMPTS = [[5, 6, 7], [100, 200], [9] * 40, [300, 1, 44, 2]]
TOKENS = 12
REFERENCE = """
import json, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
for prompt in json.loads(sys.argv[2]):
    for _ in range(int(sys.argv[3])):
        prompt.append(int(model(torch.tensor([prompt])).logits[0, -1].argmax()))
    print(prompt[-int(sys.argv[3]):])
"""
ENV = {
    **engines.REAL_ENV,
    "PYTHONPATH": f"{ROOT}/tests/replica/engines/vllm:{ROOT}/src",
    "GLOO_SOCKET_IFNAME": "lo",
}
FLAGS = [*engines.REAL_FLAGS, "--worker-extension-cls", "cpu_experts.Extension"]


def token_ids(responses):
    return [token for response in responses for output in response.outputs for token in output.token_ids]


async def test_both_ranks_serve_and_a_stream_outlives_the_kill_of_one(tmp_path):
    model, programs = tiny.model(tmp_path / "moe"), engines.real_bin()
    flags = [*FLAGS, "--data-parallel-size", 2, "--enable-expert-parallel", "--stall-timeout", 120]
    with starting_up(model, "--max-num-seqs", 4, *flags, bin=programs, env=ENV) as up:
        async with up.wait_ready(engines.BOOT_LIMIT_S).calling() as caller:
            await caller.until_ready(2)
            streams = [caller.client.generate(prompt, max_tokens=TOKENS, **GREEDY) for prompt in PROMPTS]
            answers = await asyncio.gather(*map(collect, streams))
            assert len({responses[0].replica_id for responses in answers}) == 2
            command = [programs / "python", "-c", REFERENCE, model, json.dumps(PROMPTS), str(TOKENS)]
            reference = await asyncio.to_thread(subprocess.check_output, command, env=environment(**ENV))
            assert list(map(token_ids, answers)) == list(map(json.loads, reference.splitlines()))

            unbroken = await collect(caller.client.generate(PROMPTS[0], max_tokens=200, **GREEDY))
            stream = caller.client.generate(PROMPTS[0], max_tokens=200, **GREEDY)
            first = await anext(stream)
            (idle,) = [replica for replica in await caller.ready() if replica.info.id != first.replica_id]
            os.kill(idle.info.pid, signal.SIGKILL)
            assert token_ids([first, *await collect(stream)]) == token_ids(unbroken)
            await caller.until_ready(2, limit_s=engines.BOOT_LIMIT_S)
            assert [replica.restarts for replica in await caller.ready()] == [1, 1]
