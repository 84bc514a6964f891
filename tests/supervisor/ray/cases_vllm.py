"""The official vLLM wheel on a Ray node, with a pause for its forward pass. The head has no vLLM."""

import os
from importlib.util import find_spec

from tests.supervisor.ray.cluster import Cluster, ray_up
from tests.support.caller import CHAT, HELLO
from tests.support.engines import BOOT_LIMIT_S, TIMED_ENV, TIMED_FLAGS, timed_bin
from tests.support.processes import dpctl
from tests.support.waiting import wait_until


async def test_a_head_without_vllm_serves_it_from_a_node():
    assert not find_spec("vllm")
    cluster = Cluster()
    with cluster.host(1, timed_bin(), TIMED_ENV) as host:
        with ray_up(os.environ["MODEL_FOLDER"], "--name", "m", *TIMED_FLAGS) as up:
            async with up.calling(up.token) as caller:
                await caller.until_ready(1, limit_s=BOOT_LIMIT_S)
                (replica,) = await caller.ready()
                assert (replica.info.engine, replica.info.host) == ("vllm", host)
                answer = await caller.json(CHAT, model="m", messages=HELLO, max_tokens=5, ignore_eos=True)
                assert answer["usage"]["completion_tokens"] == 5
            assert "EngineCore" in up.dpctl("replicas", "logs", replica.info.id).stdout
            assert dpctl("ray", "down", limit_s=BOOT_LIMIT_S).stdout == "Stopped m\n"
            assert up.popen.wait() == 0
        assert not cluster.groups()
        wait_until(lambda: not cluster.replicas())
