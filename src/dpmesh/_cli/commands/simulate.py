"""Answers one question about a trace: the capacity, the fleet for a rate, or the latency at a rate."""

import asyncio
import json
import math
import signal
from argparse import Namespace
from dataclasses import asdict, fields
from importlib.util import find_spec
from itertools import cycle, islice
from typing import Any

from rich.console import Console
from rich.table import Table

from dpmesh._cli.arguments.simulate import MAX_REPLICAS
from dpmesh._errors import StartError, UsageError
from dpmesh._simulator import search
from dpmesh._simulator.fleet import FrontTime
from dpmesh._simulator.replay import POLICY_NAMES, Result, Scenario, replay
from dpmesh._simulator.trace import read_trace
from dpmesh._simulator.traffic import Traffic
from dpmesh._slo import TAIL_FACTOR, TAIL_SHARE, Slo
from dpmesh.replica._engines.sim.hardware import Hardware, StepTime
from dpmesh.replica._engines.sim.host import Sharing

_PLOTTED_SHARES = (0.25, 0.5, 0.7, 0.85, 1, 1.1)  # of the rate in the answer
_COLUMNS = {
    "REPLICAS": "{replicas}",
    "RPS": "{rate_rps:.4g}",
    "WITHIN-TARGET": "{within_target:.1%}",
    "FIRST-P50": "{first_token_p50_s:.2f}s",
    "FIRST-P99": "{first_token_p99_s:.2f}s",
    "TOKEN-P50": "{token_p50_s:.3f}s",
    "TOKEN-P99": "{token_p99_s:.3f}s",
    "CACHED": "{cached_share:.0%}",
    "STALL-P99": "{stall_p99_s:.2f}s",
}
_SHARING_COLUMNS = {"FROM-HOST": "{host_share:.0%}", "FROM-PEERS": "{peer_share:.0%}"}
_UNDERSTOOD = "The trace has {requests:,} requests over {duration_s:,.1f} s, or {rate_rps:.4g} a second.\n"
Answer = tuple[str, dict[str, Any], list[Result]]  # as a sentence, as JSON, and the replays behind it


async def simulate(args: Namespace) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a replay never yields to the event loop
        asyncio.get_running_loop().remove_signal_handler(number)
        signal.signal(number, signal.SIG_DFL)
    _check(args)
    traffic = read_trace(args.trace, args.kv_tokens, args.block_tokens, args.time_unit, args.model or "")
    traffic = traffic.in_whole_blocks(args.kv_block_tokens if args.prefix_caching else args.kv_tokens + 1)
    if traffic.rate_rps == math.inf and not args.rate:
        raise UsageError(f"{args.trace}: all requests have one timestamp, so only --rate can replay it")
    read = {"requests": len(traffic.requests), "duration_s": traffic.requests[-1].at_s}
    read["rate_rps"] = traffic.rate_rps if read["duration_s"] else 0
    if args.output != "json":
        print(_UNDERSTOOD.format_map(read), flush=True)
    question = _at_rate if args.rate else _size if args.size_for else _capacity
    sentence, answer, results = question(traffic, args)
    if args.plot and answer["rate_rps"]:
        results = _plot(traffic, _scenario(args, answer["replicas"]), answer["rate_rps"], args)
    if args.output == "json":
        about = {"engine": "sim", "policy": args.policy, "trace": read}
        return print(json.dumps({**about, **answer, "replays": list(map(asdict, results))}, indent=2))
    columns = _COLUMNS | (_SHARING_COLUMNS if args.gib else {})
    table = Table(*columns, box=None, pad_edge=False)
    for result in results:
        table.add_row(*(template.format_map(asdict(result)) for template in columns.values()))
    Console(width=200).print(table)
    print(f"\n{sentence} Policy {args.policy}; engine timing is modelled (sim).")


def _check(args: Namespace) -> None:
    if args.policy not in POLICY_NAMES:
        raise UsageError(f"--policy must be one of {', '.join(POLICY_NAMES)}")
    if args.prefill_replicas and not args.gib:
        raise UsageError("--prefill-replicas needs --kv-share, through which a hand-over's KV travels")
    if not args.gib and Sharing(0, args.token_kib, args.host_gb_s, args.peer_gb_s) != Sharing():
        raise UsageError("--kv-token-kib, --host-gb-s and --peer-gb-s need --kv-share")
    if args.gib and not args.prefix_caching:
        raise UsageError("--kv-share needs prefix caching")
    if args.prefill_replicas and (args.size_for or args.prefill_replicas >= args.replicas):
        raise UsageError("--prefill-replicas must be below --replicas, and does not go with --size-for")
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError("--plot must end in .png, .svg or .pdf")
    if args.plot and not args.plot.parent.is_dir():
        raise UsageError(f"--plot: there is no folder {args.plot.parent}")
    if args.plot and not find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: install dpmesh with its [plot] extra")


def _scenario(args: Namespace, replicas: int) -> Scenario:
    step_time, slo, front, sharing = (
        {field.name: getattr(args, field.name) for field in fields(kind)}
        for kind in (StepTime, Slo, FrontTime, Sharing)
    )
    sizes = args.max_num_seqs, args.max_num_batched_tokens, args.kv_tokens
    fleet = [
        Hardware(*sizes, speed, StepTime(**step_time), Sharing(**sharing))
        for speed in islice(cycle(args.speed), replicas)
    ]
    timing = args.async_scheduling, args.loop or 0, FrontTime(**front)
    return Scenario(
        fleet,
        args.policy,
        Slo(**slo),
        *timing,
        rebalance=not args.no_rebalance,
        prefillers=args.prefill_replicas,
    )


def _rate_rps(traffic: Traffic, given: float | str) -> float:
    return min(traffic.rate_rps, search.highest_rps(traffic)) if given == "recorded" else float(given)


def _at_rate(traffic: Traffic, args: Namespace) -> Answer:
    result = replay(traffic, _scenario(args, args.replicas), _rate_rps(traffic, args.rate))
    return f"{result.within_target:.1%} of requests are within the SLO.", asdict(result), [result]


def _capacity(traffic: Traffic, args: Namespace) -> Answer:
    result = search.capacity(traffic, scenario := _scenario(args, args.replicas))
    if result is None:
        nothing = dict.fromkeys(("capacity_rps", "bounded_capacity_rps", "rate_rps"), 0.0)
        sentence = "No rate meets the SLO: loosen it with --ttft and --tpot."
        return sentence, {**nothing, "saturated": True, "replicas": args.replicas}, []
    bounded = search.bounded_capacity(traffic, scenario, result)
    bounded_rps = bounded.rate_rps if bounded else 0.0
    saturated = result.rate_rps < search.highest_rps(traffic)
    sentence = (
        f"Capacity is {result.rate_rps:.4g} requests a second, "
        f"{result.rate_rps / traffic.rate_rps:.3g} times the trace's own rate. With {TAIL_SHARE:.0%} of "
        f"first tokens within {TAIL_FACTOR} times their limit, it is {bounded_rps:.4g}."
        if saturated
        else "The trace meets the SLO even as one burst: lengthen it with --loop to find the capacity."
    )
    answer = {"capacity_rps": result.rate_rps, "bounded_capacity_rps": bounded_rps, "saturated": saturated}
    return sentence, answer | asdict(result), [result]


def _size(traffic: Traffic, args: Namespace) -> Answer:
    rate_rps, tried = _rate_rps(traffic, args.size_for), dict[int, Result]()

    def passes(replicas: int) -> bool:
        tried[replicas] = replay(traffic, _scenario(args, replicas), rate_rps)
        return tried[replicas].passed

    guess = math.ceil(rate_rps / search.compute_bound_rps(traffic, _scenario(args, 1)))
    fewest = search.fewest_replicas(passes, guess, MAX_REPLICAS)
    if fewest is None:
        raise StartError(f"even {MAX_REPLICAS} replicas miss the SLO at {rate_rps:.4g} requests a second")
    sentence = f"{rate_rps:.4g} requests a second need {fewest} replica(s)."
    return sentence, asdict(tried[fewest]), [tried[replicas] for replicas in sorted(tried)]


def _plot(traffic: Traffic, scenario: Scenario, rate_rps: float, args: Namespace) -> list[Result]:
    from dpmesh._simulator.plot import draw

    results = [replay(traffic, scenario, share * rate_rps) for share in _PLOTTED_SHARES]
    try:
        draw({f"{len(scenario.fleet)} replica(s)": {scenario.policy: results}}, scenario.slo.share, args.plot)
    except OSError as error:
        raise StartError(f"cannot write {args.plot}: {error.strerror}") from None
    return results
