"""How long an update of a fleet's weights takes, beside one engine's own reload."""

import asyncio
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import aiohttp

from tests.replica.engines.vllm.tiny import salted
from tests.support.engines import BOOT_LIMIT_S, MODEL, TIMED_ENV, TIMED_FLAGS, timed_bin
from tests.support.processes import Up, running, sim_up, starting_up

RELOAD_S, ROUNDS = 2.0, 9
ENV = TIMED_ENV | {"TIMED_RELOAD_S": str(RELOAD_S), "VLLM_SERVER_DEV_MODE": "1"}


async def timed(update: Callable[[int], Awaitable[None]]) -> list[float]:
    times_s = []
    for number in range(ROUNDS):
        began = time.monotonic()
        await update(number)
        times_s.append(time.monotonic() - began)
        await asyncio.sleep(0.5)
    return times_s


async def of_mesh(up: Up, replicas: int, sources: list[str]) -> list[float]:
    async with up.calling() as caller:
        await caller.until_ready(replicas, limit_s=BOOT_LIMIT_S)

        async def update(number: int) -> None:
            assert len((await caller.client.update_weights(sources[number])).done) == replicas

        await asyncio.sleep(4)
        return await timed(update)


async def of_one_engine(sources: list[str]) -> list[float]:
    socket = str(Path(sources[0]).with_name("socket"))
    with running(timed_bin() / "vllm", "serve", MODEL, "--uds", socket, *TIMED_FLAGS, env=ENV) as server:
        server.expect("Application startup complete", BOOT_LIMIT_S)
        async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(socket)) as http:

            async def update(number: int) -> None:
                body = {"method": "reload_weights", "kwargs": {"weights_path": sources[number]}}
                (await http.post("http://vllm/collective_rpc", json=body)).raise_for_status()

            return await timed(update)


def shown(times_s: list[float]) -> str:
    return f"{statistics.median(times_s) * 1e3:,.0f} ms (at most {max(times_s) * 1e3:,.0f})"


async def main(folder: Path) -> None:
    with sim_up("--replicas", 64) as up:
        print(f"64 sim replicas: {shown(await of_mesh(up, 64, [f'step-{n}' for n in range(ROUNDS)]))}")
    sources = [salted(folder / f"step-{number}", number) for number in range(ROUNDS)]
    alone = await of_one_engine(sources)
    with starting_up(MODEL, "--replicas", 2, *TIMED_FLAGS, bin=timed_bin(), env=ENV) as up:
        fleet = await of_mesh(up.wait_ready(BOOT_LIMIT_S), 2, sources)
    ratio = statistics.median(fleet) / statistics.median(alone)
    print(f"2 timed replicas: {shown(fleet)}, {ratio:.2f}x the {shown(alone)} of plain vllm serve")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(main(Path(name)))
