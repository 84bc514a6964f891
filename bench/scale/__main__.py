"""Prints the scheduler's table in docs/benchmarks.md: its CPU time beside a bare gRPC echo's."""

import argparse
import asyncio
import gc
import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import truediv
from statistics import median

import grpc
import psutil
import uvloop

from bench.scale.crowd import Crowd, joined
from dpmesh._net.credentials import Credentials
from dpmesh._tasks import cancel_and_wait
from dpmesh.replica._engines.sim.hardware import Hardware, StepTime
from dpmesh.replica._engines.sim.host import Sharing
from dpmesh.v1.scheduler_pb2 import StatusRequest

_CREDENTIALS = Credentials("the-benchmark-token")
_ECHOES_AT_ONCE = 64
_WARM_HEARTBEATS = 40  # from each replica, whose speed the scheduler has then learned
# Prefill is six times as quick as an 8B model's on an H100, so that 64 replicas keep the scheduler busy.
_QUICK = StepTime(prefill_token_us=3, decode_context_us=0.01)


@dataclass(frozen=True)
class Case:
    replicas: int
    users: int
    output_tokens: int
    hardware: Hardware
    warm_turns: int = 3  # for each user, before anything is measured
    chat_turns: int = 5  # at most; a chat leaves one entry in the index however long it is


CASES = {
    "64 replicas": Case(64, 64 * 48, 32, Hardware(step_time=_QUICK)),
    # The engines must be slower than the scheduler, or requests would wait on the way to its queue.
    "10,000 queued": Case(64, 64 * 48 + 10_500, 128, Hardware(max_num_seqs=48, step_time=_QUICK)),
    # Its requests are longer, or the crowd would want more than its core, and answer the scheduler late.
    "1,024 replicas": Case(1024, 1024 * 24, 128, Hardware(speed=1 / 10, step_time=_QUICK)),
    "1,024 replicas, full index": Case(
        1024,
        1024 * 24,
        128,
        Hardware(speed=1 / 10, step_time=_QUICK, sharing=Sharing(gib=119)),
        warm_turns=20,
        chat_turns=1,
    ),
    "64 replicas, heartbeats alone": Case(64, 64 * 48, 50_000, Hardware(kv_tokens=10**7)),
    "1,024 replicas, heartbeats alone": Case(
        1024, 1024 * 24, 50_000, Hardware(speed=1 / 10, kv_tokens=10**7)
    ),
}
_USUAL_CASES = [name for name, case in CASES.items() if case.warm_turns == Case.warm_turns]  # others are slow


@contextmanager
def server(*words: str) -> Iterator[tuple[psutil.Process, str]]:
    env = os.environ | _CREDENTIALS.environment()
    with open(os.memfd_create("log"), "w+") as log:
        process = psutil.Popen([sys.executable, "-m", *words], env=env, stdout=log, stderr=subprocess.STDOUT)
        try:
            while not (found := re.search(rb"listening on (\S+)", os.pread(log.fileno(), 4096, 0))):
                assert process.poll() is None, os.pread(log.fileno(), 4096, 0).decode()
                time.sleep(0.05)
            yield process, found[1].decode()
        finally:
            process.kill()
            process.wait()


async def watch(process: psutil.Process, seconds: float, counts: Callable[[], dict]) -> dict[str, float]:
    """How much each count rises in a second, with the cores that the process uses meanwhile."""

    def look() -> dict[str, float]:
        return {"s": time.monotonic(), "cores": sum(process.cpu_times()[:2]), **counts()}

    before = look()
    await asyncio.sleep(seconds)
    after = look()
    return {name: (after[name] - before[name]) / (after["s"] - before["s"]) for name in after}


async def echo(seconds: float) -> dict[str, float]:
    calls = 0

    async def keep_calling() -> None:
        nonlocal calls
        while True:
            await call(b"x" * 64)
            calls += 1

    with server("bench.scale.echo") as (process, address):
        async with grpc.aio.insecure_channel(address) as channel:
            call = channel.unary_unary("/bench/Echo")
            tasks = [asyncio.create_task(keep_calling()) for _ in range(_ECHOES_AT_ONCE)]
            await asyncio.sleep(1)
            rates = await watch(process, seconds, lambda: {"done": calls, "caller": time.process_time()})
            await cancel_and_wait(*tasks)
    return rates


async def schedule(case: Case, seconds: float) -> dict[str, float]:
    crowd = Crowd(case.hardware, case.replicas)
    flags = ["--listen=127.0.0.1:0", "--max-queue=100000", f"--max-queue-tokens={10**9}"]
    with server("dpmesh._cli", "scheduler", *flags) as (process, address):
        async with joined(crowd, address, _CREDENTIALS) as stub:
            async for status in (watching := stub.WatchStatus(StatusRequest())):
                if sum(model.ready_replicas for model in status.models) == case.replicas:
                    break
            watching.cancel()
            for user in range(case.users):
                crowd.add_user(case.output_tokens, case.chat_turns)
                await asyncio.sleep(0.02 * (user % 100 == 0))
            warm = case.users * (1 if case.output_tokens > 1000 else case.warm_turns)
            while crowd.assigned < warm:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            while crowd.heartbeats < _WARM_HEARTBEATS * case.replicas:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            names = {
                "done": "assigned",
                "heartbeats": "heartbeats",
                "prompt": "prompt_tokens",
                "cached": "cached_tokens",
            }
            rates = await watch(process, seconds, lambda: {key: getattr(crowd, names[key]) for key in names})
            (status,) = (await stub.GetStatus(StatusRequest())).models
            return rates | {"queued": status.queued_requests, "mb": process.memory_info().rss / 1e6}


def spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def report(rounds: dict[str, list[dict[str, float]]]) -> None:
    def cost_us(run: dict[str, float], unit: str = "done") -> float:
        return 1e6 * run["cores"] / run[unit]

    echoes = rounds.pop("echo")
    served_us = [cost_us(run) for run in echoes]
    whole_us = [cost_us(run) + 1e6 * run["caller"] / run["done"] for run in echoes]
    print(f"\nAn echo takes {spread(whole_us, '.0f')} µs of CPU, {spread(served_us, '.0f')} in its server.\n")
    ratios = "Against the echo | Against its server | Of the first case's cost"
    print(f"| Case | A second | Cores | µs each | {ratios} | Queued | Cached | MB |")
    print("|---" * 10 + "|")
    first_us: list[float] = []
    for name, runs in rounds.items():
        unit = "heartbeats" if "heartbeats" in name else "done"
        costs = [cost_us(run, unit) for run in runs]
        first_us = first_us or costs
        cells = [
            name,
            f"{median(run[unit] for run in runs):.0f}",
            f"{median(run['cores'] for run in runs):.2f}",
            spread(costs, ".0f"),
            *(spread(list(map(truediv, theirs, costs)), ".1f") for theirs in (whole_us, served_us)),
            spread(list(map(truediv, costs, first_us)), ".1f"),
            f"{median(run['queued'] for run in runs):.0f}",
            f"{median(run['cached'] / run['prompt'] for run in runs):.0%}" if unit == "done" else "",
            f"{max(run['mb'] for run in runs):.0f}",
        ]
        print("|", " | ".join(cells), "|")


async def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scale", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4, help="measured in each case and round")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=_USUAL_CASES, metavar="CASE")
    args = parser.parse_args()
    rounds = defaultdict(list)
    for _ in range(args.rounds):
        rounds["echo"].append(await echo(args.seconds))
        for name in args.cases:
            gc.collect()
            rounds[name].append(await schedule(CASES[name], args.seconds))
            print(name, {key: round(value, 2) for key, value in rounds[name][-1].items()}, file=sys.stderr)
    report(rounds)


if __name__ == "__main__":
    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, psutil.Process().rlimit(psutil.RLIMIT_NOFILE)[1:] * 2)
    gc.disable()  # a collection would stop a thousand engines for half a second
    uvloop.run(main())
