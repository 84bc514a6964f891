"""Over a million requests, with cancels, through `dpctl up --engine sim`. It is `make soak`.

It fails if a process grows by more than 10% after the warm-up, an answer is wrong, or work is left over.
"""

import argparse
import asyncio
import os
import sys
import time

import psutil
import uvloop

from bench.overhead.fronts import KEY
from bench.overhead.measure import cpu_s, rss_mb, table
from bench.soak.traffic import Traffic
from tests.support.processes import sim_up
from tests.support.waiting import until

_PARTS = 10  # the first is the warm-up, in which the prefix caches and the scheduler's history fill
_GROWTH_LIMIT = 0.10


def _name(process: psutil.Process) -> str:
    words = process.cmdline()
    role = next((word for word in ("up", "scheduler", "shim", "replica") if word in words), "guardian")
    return f"{'Python client and load' if process.pid == os.getpid() else role} {process.pid}"


async def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--requests", type=int, default=1_000_000, help="over HTTP, of which 5%% are cancelled"
    )
    parser.add_argument(
        "--cancels", type=int, default=50_000, help="from the Python client, and a tenth more by gRPC"
    )
    parser.add_argument("--shim-workers", type=int, default=1)
    args = parser.parse_args()

    with sim_up("--replicas", 2, "--api-key", KEY, "--shim-workers", args.shim_workers) as up:
        (token,) = [path.read_text() for path in up.folder.rglob("*token*") if path.is_file()]
        processes = {_name(process): process for process in (*up.family(), psutil.Process())}
        sizes_mb, files, tasks = {name: [] for name in processes}, {name: [] for name in processes}, []
        async with up.calling(token) as admin, up.calling(KEY) as caller:
            traffic, began = Traffic(caller), time.monotonic()
            for _ in range(_PARTS):
                await traffic.send(args.requests // _PARTS, args.cancels // _PARTS)
                await admin.until_idle()
                for name, process in processes.items():  # one that has been restarted raises
                    sizes_mb[name].append(rss_mb([process]))
                    files[name].append(process.num_fds())
                tasks.append(len(asyncio.all_tasks()))
                now = " ".join(f"{sizes[-1]:.1f}" for sizes in sizes_mb.values())
                print(
                    f"{traffic.sent.total():,} requests in {time.monotonic() - began:.0f} s; MB: {now}",
                    flush=True,
                )
            await until(lambda: len(asyncio.all_tasks()) <= tasks[0])
        growths = {name: max(sizes) / sizes[0] - 1 for name, sizes in sizes_mb.items()}
        table("Requests", *([kind, f"{count:,}"] for kind, count in traffic.sent.most_common()))
        table(
            f"Growth after the warm-up. The client's tasks went from {tasks[0]} to {tasks[-1]}",
            ["process", "MB then", "MB at most", "growth", "open files", "CPU seconds"],
            *(
                [
                    name,
                    f"{sizes[0]:.1f}",
                    f"{max(sizes):.1f}",
                    f"{growths[name]:.1%}",
                    f"{files[name][0]} to {files[name][-1]}",
                    f"{cpu_s([processes[name]]):.0f}",
                ]
                for name, sizes in sizes_mb.items()
            ),
        )
    return max(growths.values()) <= _GROWTH_LIMIT


sys.exit(None if uvloop.run(main()) else f"A process grew by more than {_GROWTH_LIMIT:.0%}.")
