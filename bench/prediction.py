"""How well a recorded trace and a profile predict a live mesh. It is `make bench-prediction`.

It does what a user would: `dpctl verify`, then `dpctl up --record-trace` under load, then `dpctl simulate`.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from dataclasses import fields
from pathlib import Path
from statistics import median

from bench.live.load import Outcome, meets, replay, tpot_s
from dpmesh._simulator import search
from dpmesh._simulator.replay import Scenario
from dpmesh._simulator.traffic import Arrival, Traffic, pieces
from dpmesh._slo import Slo
from dpmesh.replica._engines.sim.hardware import Hardware, StepTime
from tests.support import engines
from tests.support.processes import dpctl, starting_up

_HIDDEN_STEP_US = "14000,110,0.004,240,0.3"  # in no proportion to the simulator's defaults


def chats(requests: int, block_tokens: int, seed: int) -> Traffic:
    """Questions of varied length on four system prompts, at random times."""
    rng, at_s, arrivals = random.Random(seed), 0.0, []
    for index in range(requests):
        blocks = [rng.randrange(4)] * 2 + [index + 4] * rng.randint(1, 6)
        tokens = block_tokens * len(blocks)
        output = rng.randint(20, 20 + block_tokens // 2)
        arrivals.append(Arrival(at_s, tokens, output, pieces(blocks, tokens, block_tokens)))
        at_s += rng.expovariate(1)
    return Traffic(arrivals)


def compare(outcomes: list[Outcome], setup: Scenario, predicted: dict[str, float]) -> str:
    share = sum(meets(outcome, setup) for outcome in outcomes) / len(outcomes)
    ttft_s, token_s = median(each.first_token_s for each in outcomes), median(map(tpot_s, outcomes))
    said_ttft_s, said_token_s = predicted["first_token_p50_s"], predicted["token_p50_s"]
    return (
        f"within the SLO {share:.1%}, predicted {predicted['within_target']:.1%}; "
        f"median TTFT {1000 * ttft_s:.0f} ms, predicted {said_ttft_s / ttft_s:.2f}x; "
        f"median TPOT {1000 * token_s:.1f} ms, predicted {said_token_s / token_s:.2f}x"
    )


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["timed", "real"])
    parser.add_argument("--loads", type=float, nargs="+", default=[0.6, 1], help="of the simulated capacity")
    args = parser.parse_args()
    if args.engine == "timed":
        replicas, requests, block_tokens, flags = 2, 300, 256, engines.TIMED_FLAGS
        options = {"bin": engines.timed_bin(), "env": engines.TIMED_ENV | {"TIMED_STEP_US": _HIDDEN_STEP_US}}
    else:  # a second replica would share its core with the mesh and the load
        replicas, requests, block_tokens, flags = 1, 80, 32, engines.REAL_FLAGS
        options = {"bin": engines.real_bin(), "env": engines.REAL_ENV}
    words = [engines.MODEL, "--name", "m", "--replicas", replicas, "--max-model-len", 8192, *flags]
    report, recorded, trace = folder / "report.json", folder / "recorded.jsonl", folder / "trace.jsonl"

    verified = dpctl("verify", *words, "-o", "json", limit_s=1800, **options)
    report.write_text(verified.stdout)
    print(verified.stderr, verified.stdout, flush=True)
    profile = json.loads(verified.stdout)["profile"]
    step_time = StepTime(*(profile[field.name] for field in fields(StepTime)))
    limits = (profile[name] for name in ("max_num_seqs", "max_num_batched_tokens", "kv_tokens"))
    slo = Slo(ttft_s=40 * step_time.base_us / 1e6, tpot_s=4 * step_time.base_us / 1e6)
    setup = Scenario([Hardware(*limits, step_time=step_time)] * replicas, slo=slo)
    asked = [
        "--profile",
        report,
        "--replicas",
        replicas,
        "--first-token-s",
        slo.ttft_s,
        "--token-s",
        slo.tpot_s,
    ]

    with starting_up(*words, "--record-trace", recorded, **options) as up:
        up.wait_ready(engines.BOOT_LIMIT_S)
        for seed, load in enumerate(args.loads):
            traffic = chats(requests, block_tokens, seed)
            rate_rps = (
                load * search.capacity(traffic.in_whole_blocks(profile["kv_block_tokens"]), setup).rate_rps
            )
            outcomes = asyncio.run(replay(up.url, list(traffic.paced(rate_rps)), [""] * requests, str(seed)))
            time.sleep(2)  # for the scheduler to write its last lines
            trace.write_text("\n".join(recorded.read_text().splitlines()[-requests:]))
            predicted = json.loads(
                dpctl("simulate", trace, "--rate", "recorded", *asked, "-o", "json").stdout
            )
            print(f"At {rate_rps:.3g} requests a second: {compare(outcomes, setup, predicted)}", flush=True)


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch))
