"""Compares autoscaling on a day-shaped load with the best schedule chosen in hindsight, in virtual time.

The scheduler's core and its autoscaler are the production ones, with their default settings. A replica
counts from its launch, 90 s before it serves, until it has drained. A day is good if the SLO's share of its
requests meet the SLO, and the tail keeps its bound. A refused request misses both.

The schedule knows the day's true rate, and keeps replicas in proportion to it. It launches each exactly 90 s
before it is needed, which is later for long requests, whose load lags their rate. It may drop one at any
second. The proportion is bisected by replaying the same requests, and the autoscaler is compared with the
dearest schedule that failed, so a coarse search counts against it. The floor is what serving every request
takes of compute and KV cache alone, with fractions of replicas that start at once and with no queueing.
"""

import argparse
import math
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import fmean

from dpmesh._config.slo import to_proto
from dpmesh._lifecycle import DRAINED, DRAINING, STARTING
from dpmesh._limits import SCALE_DOWN_AFTER_S
from dpmesh._simulator.fleet import NEVER, Clock, ClockedEngine, SimRequest
from dpmesh._simulator.mesh import SimMesh
from dpmesh._simulator.traffic import Arrival
from dpmesh._slo import TAIL_FACTOR, TAIL_SHARE, Slo, Verdict
from dpmesh.replica._engines.sim.hardware import Hardware
from dpmesh.scheduler._scaling.desired import DesiredModel
from dpmesh.scheduler._scaling.store import SpecStore
from dpmesh.v1.operations_pb2 import ModelPlan, ModelReport
from dpmesh.v1.scheduler_pb2 import HeartbeatRequest
from dpmesh.v1.spec_pb2 import ModelSpec, Scaling

START_S = 90
DAY_S = 7200
PEAK_REPLICAS = 9  # at the floor
# The rate at each second hour from 4 in the morning, as a share of the peak.
SHAPE = (0.2, 0.25, 0.55, 0.9, 0.75, 0.95, 1.0, 0.8, 0.7, 0.55, 0.35, 0.22, 0.2)
SEARCH_STEP = 0.1 * PEAK_REPLICAS
MODEL = "model"
SPEED = 1 / 8  # of an 8B model on an H100, so that a day has fewer requests to replay
SLOS = {
    "default": Slo(ttft_s=1 / SPEED, tpot_s=0.05 / SPEED),
    "strict": Slo(ttft_s=1 / SPEED, tpot_s=0.025 / SPEED, share=0.99),
}


@dataclass(frozen=True)
class Kind:
    """Requests whose sizes are lognormal, each given as a median, a sigma and a most."""

    prompt: tuple[int, float, int]
    output: tuple[int, float, int]
    hardware: Hardware
    lag_s: float = 0  # by which its load follows a rise in its rate: about half of a request's life

    def draw(self, rng: random.Random, at_s: float) -> Arrival:
        sizes = (
            max(1, min(most, round(median * rng.lognormvariate(0, sigma))))
            for median, sigma, most in (self.prompt, self.output)
        )
        return Arrival(at_s, next(sizes), next(sizes))

    def most_rps(self, slo: Slo) -> float:
        """What one replica could serve, if its steps were as long as TPOT or its KV cache allows."""
        rng, cost = random.Random(0), self.hardware.step_time
        sizes = [(r.prompt_tokens, r.output_tokens) for r in (self.draw(rng, 0) for _ in range(20_000))]
        held = fmean(output * (prompt + output / 2) for prompt, output in sizes)  # tokens, times steps
        work_us = fmean(cost.prefill_us(0, prompt) + cost.decode_us * output for prompt, output in sizes)
        work_s, base_s = (us / 1e6 / SPEED for us in (work_us + cost.decode_context_us * held, cost.base_us))
        return min((1 - base_s / slo.tpot_s) / work_s, 1 / (work_s + base_s * held / self.hardware.kv_tokens))


KINDS = {
    "chat": Kind((2500, 0.9, 30_000), (250, 0.7, 2000), Hardware(speed=SPEED), 40),
    "reasoning": Kind((600, 0.8, 8000), (1200, 0.6, 6000), Hardware(speed=SPEED, kv_tokens=120_000), 120),
}


# The part of a replica that a schedule goes without. Each is the cheapest of those tried, from 0 to 0.8.
SLACKS = {("chat", "default"): 0.4}


def shape(at_s: float) -> float:
    index, part = divmod(at_s % DAY_S / DAY_S * (len(SHAPE) - 1), 1)
    return (1 - part) * SHAPE[int(index)] + part * SHAPE[int(index) + 1]


def arrivals(kind: Kind, peak_rps: float, seed: int) -> Iterator[Arrival]:
    rng, at_s = random.Random(seed), 0.0
    while (at_s := at_s + rng.expovariate(peak_rps)) < DAY_S:
        if rng.random() < shape(at_s):
            yield kind.draw(rng, at_s)


@dataclass(eq=False)
class Launched:
    ready_at: float
    id: str = ""  # once it serves
    leaving: bool = False


class ElasticMesh(SimMesh):
    """Also plays a supervisor, whose replicas take a while to start and drain before they stop."""

    def __init__(self, clock: Clock, hardware: Hardware, slo: Slo, replicas: int) -> None:
        super().__init__(clock, [], slo)
        self.units = [Launched(0) for _ in range(replicas)]
        self._hardware, self._joined = hardware, dict[str, Launched]()
        self.keep(replicas)

    def keep(self, replicas: int) -> None:
        staying, now = [unit for unit in self.units if not unit.leaving], self.clock.now
        for unit in staying[replicas:]:
            unit.leaving = True
        self.units = [unit for unit in self.units if unit.id or not unit.leaving]
        self.units += [Launched(now + START_S) for _ in range(replicas - len(staying))]
        for unit in self.units:
            if not unit.id and unit.ready_at <= now:
                unit.id = str(len(self._joined))
                self._joined[unit.id] = unit
                self.join(ClockedEngine(self.clock, self._hardware, plans_ahead=False))

    def hear(self, replica_id: str, heartbeat: HeartbeatRequest) -> None:
        if not (unit := self._joined[replica_id]).leaving:
            super().hear(replica_id, heartbeat)
        elif unit in self.units:
            heartbeat.state = DRAINING
            super().hear(replica_id, heartbeat)
            if not (endpoint := self.core.datastore.endpoints[replica_id]).load.sequences:
                endpoint.state = DRAINED  # or it would be missed
                self.units.remove(unit)
                self._deliver(self.core.replica_left(replica_id, self.clock.now))


Count = Callable[[ElasticMesh], int]  # asked each second


def autoscaled(mesh: ElasticMesh, slo: Slo) -> Count:
    model = DesiredModel(MODEL, SpecStore(), mesh.core.datastore, mesh.core.queues)
    bounds = Scaling(min_replicas=1, max_replicas=64, scale_down_after_s=SCALE_DOWN_AFTER_S)
    plan = ModelPlan(spec=ModelSpec(name=MODEL), replicas=len(mesh.units))

    def count(mesh: ElasticMesh) -> int:
        report = ModelReport(plan=plan, own=bounds, own_slo=to_proto(vars(slo)), spare=bounds.max_replicas)
        for unit in mesh.units:
            report.units.add(id=str(id(unit)), replica_ids=[unit.id], state=STARTING, leaving=unit.leaving)
        model.hear(0, report, reconnected=False)
        model.restate_slo({})
        verdicts = Counter({each: mesh.core.outcomes.verdicts.pop((MODEL, each), 0) for each in Verdict})
        for sent in model.review(mesh.clock.now, verdicts, settling=False).values():
            plan.CopyFrom(sent)
        return plan.replicas

    return count


@dataclass
class Day:
    """One replay. It is cut short once a schedule has failed for certain."""

    replica_hours: float = 0.0
    met: float = 0.0
    in_tail: float = 0.0
    counts: list[int] = field(default_factory=list)  # in each second

    def is_good(self, slo: Slo) -> bool:
        return self.met >= slo.share and self.in_tail >= TAIL_SHARE


def replay(traffic: list[Arrival], kind: Kind, slo: Slo, first: int, schedule: list[int] | None) -> Day:
    clock, day, requests = Clock(), Day(), list[SimRequest]()
    mesh = ElasticMesh(clock, kind.hardware, slo, first)
    count = (lambda mesh: schedule[int(clock.now)]) if schedule else autoscaled(mesh, slo)
    times, misses, open_requests = [each.at_s for each in traffic], Counter[str](), list[SimRequest]()

    def judge() -> None:
        for each in open_requests:
            if each.settled:
                ttft_s, cold_s = (
                    each.first_token_at - each.arrived_at,
                    kind.hardware.cold_prefill_s(each.prompt_tokens),
                )
                verdict = slo.judge(ttft_s, cold_s, each.ended_at - each.first_token_at, each.max_tokens)
                misses.update(
                    slo=verdict != Verdict.MET, tail=ttft_s > TAIL_FACTOR * slo.ttft_limit_s(cold_s)
                )
        open_requests[:] = [each for each in open_requests if not each.settled]
        day.met, day.in_tail = (1 - misses[key] / len(traffic) for key in ("slo", "tail"))

    for second in range(DAY_S):
        for arrival in traffic[len(requests) : bisect_right(times, second)]:
            clock.run_until(arrival.at_s)
            requests.append(request := SimRequest.of(arrival, len(requests) + 1))
            open_requests.append(request)
            mesh.arrive(request)
        clock.run_until(second)
        mesh.keep(count(mesh))
        day.counts.append(len(mesh.units))
        if schedule and not second % 60:
            judge()
            if not day.is_good(slo):
                return day
    clock.run_until(NEVER)
    judge()
    day.replica_hours = sum(day.counts) / 3600
    return day


def scheduled(peak_replicas: float, kind: Kind, slack: float) -> list[int]:
    """The count to have launched in each second."""
    rates = (min(shape(second), shape(second - kind.lag_s)) for second in range(DAY_S + START_S))
    needed = [max(1, math.ceil(peak_replicas * rate - slack)) for rate in rates]
    return [max(needed[second : second + START_S + 1]) for second in range(DAY_S)]


def hindsight(traffic: list[Arrival], kind: Kind, slo: Slo, slack: float) -> tuple[float, float]:
    """The replica-hours of the dearest schedule that failed, and of the cheapest that was good."""
    low, high, peak, good_hours, drain_hours = -math.inf, math.inf, float(PEAK_REPLICAS), math.inf, 0.0
    while high - low > 0.3 * SEARCH_STEP:
        schedule = scheduled(peak, kind, slack)
        if (day := replay(traffic, kind, slo, schedule[0], schedule)).is_good(slo):
            high, good_hours, drain_hours = peak, day.replica_hours, day.replica_hours - sum(schedule) / 3600
        else:
            low = peak
        peak = min(low + SEARCH_STEP, (low + high) / 2) if low > 0 else high - SEARCH_STEP
    return sum(scheduled(low, kind, slack)) / 3600 + drain_hours, good_hours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    seed = parser.parse_args().seed
    print("| Traffic | SLO | Met | In the tail's bound | Replica-hours | Hindsight | Floor | Ratio |")
    print("|---" * 8 + "|")
    for kind_name, kind in KINDS.items():
        for slo_name, slo in SLOS.items():
            traffic = list(arrivals(kind, PEAK_REPLICAS * kind.most_rps(slo), seed))
            day = replay(traffic, kind, slo, math.ceil(PEAK_REPLICAS * SHAPE[0]) + 1, None)
            failed, good = hindsight(traffic, kind, slo, SLACKS.get((kind_name, slo_name), 0))
            floor = len(traffic) / kind.most_rps(slo) / 3600
            print(
                f"| {kind_name} | {slo_name} | {day.met:.1%} of {slo.share:.0%} | {day.in_tail:.1%} "
                f"| {day.replica_hours:.2f} | {failed:.2f} to {good:.2f} | {floor:.2f} "
                f"| {day.replica_hours / failed:.2f}{'' if day.is_good(slo) else ', and it fails'} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
