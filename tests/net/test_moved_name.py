"""A channel follows a name to its new address, as when Kubernetes replaces a scheduler's pod."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from dpmesh._net import transport
from dpmesh._net.address import Address
from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate

LIMIT_S = 15  # half of the time for which gRPC would keep the old address


@pytest.mark.slow
def test_a_channel_follows_a_name_that_moves(tmp_path):
    (hosts := tmp_path / "hosts").touch()
    script = f'ip link set lo up && mount --bind {hosts} /etc/hosts && exec "$@"'
    command = ["unshare", "-rmn", "sh", "-c", script, "sh", sys.executable, __file__]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


async def follow():
    async with transport.channel("scheduler.test:7070", Credentials()) as channel:
        for host in ("127.0.0.2", "127.0.0.3"):
            Path("/etc/hosts").write_text(f"{host} scheduler.test\n")  # noqa: ASYNC240
            async with transport.serve(Address(host, 7070), {}, Gate(), grace_s=0):
                await HealthStub(channel).Check(HealthCheckRequest(), wait_for_ready=True, timeout=LIMIT_S)
            await asyncio.sleep(0.5)


if __name__ == "__main__":
    asyncio.run(follow())
