"""The whole mesh against plain `vllm serve`, each on vLLM with the timed executor at an H100's speed."""

import asyncio
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import psutil

from bench.live.fronts import free_port, wait_healthy
from bench.live.load import WORDS
from bench.overhead import wire
from bench.overhead.fronts import KEY, Front
from bench.overhead.measure import cpu_s, in_turn, ratio, spread, table
from tests.support.engines import BOOT_LIMIT_S, MODEL, TIMED_ENV, TIMED_FLAGS, timed_bin
from tests.support.processes import running, starting_up

SLOTS = 32  # with more, vLLM's own processes fill two cores, and the CPU sets the pace instead of the engine
_PROMPT_TOKENS = 1000
_REQUESTS = 96
_IDLE_REQUESTS = 60
_FLAGS = [*TIMED_FLAGS, "--max-model-len", 4096, "--max-num-seqs", SLOTS, "--max-num-batched-tokens", 8192]
_PLAIN, _MESH = "vllm serve", "dpmesh"


@contextmanager
def both() -> Iterator[dict[str, Front]]:
    """A front's process is the one that holds vLLM's app, without the engine core."""
    with ExitStack() as stack:
        port = free_port()
        serve = [
            timed_bin() / "vllm",
            "serve",
            MODEL,
            "--served-model-name",
            "m",
            "--disable-uvicorn-access-log",
        ]
        plain = stack.enter_context(
            running(*serve, *_FLAGS, "--host", "127.0.0.1", "--port", port, env=TIMED_ENV)
        )
        words = [MODEL, "--name", "m", "--replicas", 1, "--api-key", KEY, *_FLAGS]
        up = stack.enter_context(starting_up(*words, bin=timed_bin(), env=TIMED_ENV)).wait_ready(BOOT_LIMIT_S)
        wait_healthy(f"http://127.0.0.1:{port}", plain)
        yield {
            _PLAIN: Front(f"http://127.0.0.1:{port}", [psutil.Process(plain.popen.pid)]),
            _MESH: Front(up.url, [psutil.Process(up.replicas()[0]["pid"])]),
        }


def _request(max_tokens: int) -> bytes:
    """No cache holds its prompt."""
    prompt = "".join(random.choices(WORDS, k=_PROMPT_TOKENS))
    return wire.post(
        KEY,
        "/v1/completions",
        prompt=prompt,
        max_tokens=max_tokens,
        ignore_eos=True,
        stream=True,
        stream_options={"include_usage": True},
    )


async def _first_token_ms(fronts: dict[str, Front]) -> dict[str, float]:
    """The fronts take turns request by request, since the machine's speed drifts by more than they differ."""
    connections = {name: await wire.Connection.open(fronts[name].url, wire.Counts()) for name in fronts}
    times_s = defaultdict(list)
    for name in list(fronts) * _IDLE_REQUESTS:
        await asyncio.sleep(0.05)
        times_s[name].append(await connections[name].ask(_request(2)))
    for connection in connections.values():
        connection.transport.close()
    return {name: 1000 * statistics.median(times_s[name]) for name in fronts}


async def _under_load(front: Front, callers: int, requests: int = _REQUESTS) -> tuple[float, float]:
    """Tokens a second, and the front end's CPU microseconds for each, over the same answers every time."""
    lengths = random.Random(0).choices(range(128, 385), k=requests)
    next_request = partial(next, iter([_request(length) for length in lengths]), None)
    counts, began, cpu_before_s = wire.Counts(), time.monotonic(), cpu_s(front.processes)
    await asyncio.gather(*(wire.keep_asking(front.url, counts, next_request) for _ in range(callers)))
    assert counts.completion_tokens == sum(lengths), counts
    return sum(lengths) / (time.monotonic() - began), 1e6 * (cpu_s(front.processes) - cpu_before_s) / sum(
        lengths
    )


async def compare(fronts: dict[str, Front], rounds: int) -> None:
    for front in fronts.values():
        await _under_load(front, 8, 8)  # a warm-up
    rows: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    idle = f"idle: ms to the first token after {_PROMPT_TOKENS:,}"
    for _ in range(rounds):
        for name, time_ms in (await _first_token_ms(fronts)).items():
            rows[idle][name].append(time_ms)
    for callers in (SLOTS, 2 * SLOTS):
        for name in in_turn(list(fronts), rounds):
            rate, cpu_us = await _under_load(fronts[name], callers)
            rows[f"{callers} callers: tokens a second"][name].append(rate)
            rows[f"{callers} callers: front end's microseconds for each"][name].append(cpu_us)
    added_ms = [mesh - plain for mesh, plain in zip(rows[idle][_MESH], rows[idle][_PLAIN], strict=True)]
    table(
        f"The timed engine at an H100's speed, with --max-num-seqs {SLOTS}",
        ["", _PLAIN, _MESH, "ratio"],
        *(
            [what, spread(got[_PLAIN]), spread(got[_MESH]), ratio(got[_MESH], got[_PLAIN], 3)]
            for what, got in rows.items()
        ),
        ["idle: ms added", "", spread(added_ms), ""],
    )


async def run(rounds: int) -> None:
    with both() as fronts:
        await compare(fronts, rounds)
