"""Measures one model's load in replicas, by what they can carry within its SLO."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dpmesh._lifecycle import CANNOT_START, IN_DRAIN, WARMING
from dpmesh._slo import Verdict
from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._fleet.pool import Pool
from dpmesh.scheduler._latency.slo import scaled_slo
from dpmesh.scheduler._queueing.queue import ModelQueue
from dpmesh.v1.fleet_pb2 import Load
from dpmesh.v1.operations_pb2 import Unit

SHORTEST_LATE_S = 1.0  # a shorter wait shows in the verdicts, if the SLO minds it
_SMOOTHING_S = 3.0
_LEAST_WORK_SHARE = 0.2  # of a step, so that a TPOT just over an empty step does not ask for every GPU


@dataclass(frozen=True)
class LoadReading:
    """One model's load at one moment, counted in whole replicas or expert-parallel groups."""

    ready: int = 0
    busy: float = 0.0  # how many its running requests would fill
    queued: float = 0.0  # how many the waiting requests would fill
    late: bool = False  # a request at the front of the queue has waited for longer than the TTFT objective
    active: bool = False  # a request is open, or has ended since the last reading
    loading: bool = False  # a replica is on its way
    drained: int = 0  # by an operator
    broken: int = 0  # failed, or in a crash loop
    # Interactive requests since the last reading. None counts as a miss if no replica could meet the SLO.
    served: int = 0
    refused: int = 0
    missed: int = 0  # of both kinds
    allowed_misses: float = 0.1  # as a share


class LoadReader:
    """Reads a pool's counters. A replica is full when its steps reach the TPOT objective, or it has no room.

    Work is the time spent on tokens, without each step's fixed cost. It does not depend on how many replicas
    share it. If a share `u` of a replica's time is work, its steps take 1 / (1 - u) times the fixed cost,
    and its requests hold their slots and KV cache for that much longer.
    """

    def __init__(self) -> None:
        self._loads: dict[Endpoint, Load] = {}
        self._read_at = -math.inf
        self._work = 0.0  # in replicas

    def read(
        self,
        pool: Pool | None,
        queues: Sequence[ModelQueue],
        units: Iterable[Unit],
        verdicts: Mapping[Verdict, int],
        unattainable: Collection[str],
        now: float,
    ) -> LoadReading:
        endpoints = pool.endpoints.values() if pool else ()
        ready = len({unit_of(endpoint) for endpoint in endpoints if endpoint.ready})
        has_served = self._note_work(endpoints, now)
        busy = queued = share = 0.0
        late = False
        if pool and ready:
            stated = {name: value for name, value in pool.stated_slo.items() if name not in unattainable}
            slo = scaled_slo(pool.speed.base_s, **stated)
            held = sum(_fullest(endpoint) for endpoint in pool.ready) * ready / len(pool.ready)
            paced = self._work / max(_LEAST_WORK_SHARE, 1 - pool.speed.base_s / slo.tpot_s)
            busy, share = max(paced, self._work + held * max(0, 1 - self._work / ready)), slo.share
            slots = sum(endpoint.load.max_sequences for endpoint in pool.ready)
            queued = sum(map(len, queues)) * ready / max(1, slots)
            late = any(
                now - request.arrived_at
                > max(SHORTEST_LATE_S, slo.ttft_limit_s(pool.speed.prefill_s(0, request.prompt_tokens)))
                for request in (entry.request for queue in queues for entry in queue.front())
            )
        states = [(unit.state, bool(unit.failure)) for unit in units if not unit.leaving]
        refused = verdicts.get(Verdict.REFUSED, 0)
        return LoadReading(
            ready=ready,
            busy=busy,
            queued=queued,
            late=late,
            active=bool(queues or refused or has_served) or any(each.load.sequences for each in endpoints),
            loading=any(state in WARMING and not has_failed for state, has_failed in states),
            drained=sum(state in IN_DRAIN for state, _ in states),
            broken=sum(state in CANNOT_START for state, _ in states),
            served=sum(verdicts.values()) - refused,
            missed=0 if unattainable else sum(verdicts.values()) - verdicts.get(Verdict.MET, 0),
            refused=refused,
            allowed_misses=1 - share,
        )

    def _note_work(self, endpoints: Iterable[Endpoint], now: float) -> bool:
        """Returns whether any request has been answered since the last reading."""
        earlier, self._loads = self._loads, {endpoint: endpoint.load.reported for endpoint in endpoints}
        work_s, has_served = 0.0, False
        for endpoint, load in self._loads.items():
            before, speed = earlier.get(endpoint, load), endpoint.load.speed
            has_served |= load.served > before.served
            if speed.samples and 0 < (busy_s := load.busy_s - before.busy_s) < 1e9:
                fixed_s = (load.steps - before.steps) * speed.base_s
                work_s += max(0, busy_s - fixed_s) / max(1, endpoint.info.rank.size)
        if (elapsed_s := now - self._read_at) > 0:
            self._work += (work_s / elapsed_s - self._work) * weight(elapsed_s, _SMOOTHING_S)
        self._read_at = now
        return has_served


def weight(elapsed_s: float, smoothing_s: float) -> float:
    """How much a new value counts in an average that forgets over `smoothing_s`."""
    return -math.expm1(-elapsed_s / smoothing_s)


def unit_of(endpoint: Endpoint) -> str:
    return endpoint.info.rank.group or endpoint.id


def _fullest(endpoint: Endpoint) -> float:
    """Queued prefill stands in for the work of an engine that does not time its steps."""
    slots, kv_cache, prefill = endpoint.load.shares()
    return max(slots, kv_cache, 0 if endpoint.load.speed.samples else prefill)
