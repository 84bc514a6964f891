"""Defines the fleet's metrics, which every shim reads from the scheduler and reports alike."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial

from dpmesh._errors import MeshError
from dpmesh.client._control import Control
from dpmesh.client._health import HEALTHS, Sight, judge, state_name
from dpmesh.client._shim.metrics.instruments import Labels, Metrics, Reading
from dpmesh.v1.fleet_pb2 import ModelStatus, ReplicaStatus, SloStatus

ANSWER_LIMIT_S = (
    3.0  # well within a scrape's usual limit, so that a frozen scheduler does not fail the scrape
)

_MODEL_GAUGES: dict[str, tuple[str, Callable[[ModelStatus], float]]] = {
    "utilization_percent": ("Mean use of the ready replicas' fullest resource", lambda m: m.utilization),
    "full": ("1 if a new request could not start now", lambda m: m.full),
    "replicas": ("Replicas in any state", lambda m: m.replicas),
    "ready_replicas": ("Replicas that take requests", lambda m: m.ready_replicas),
    "wanted_replicas": ("Replicas that it should have, for an autoscaler", lambda m: m.wanted_replicas),
    "queued_requests": ("Requests in the scheduler's queue", lambda m: m.queued_requests),
    "queued_tokens": ("Prompt tokens not yet prefilled, queue included", lambda m: m.queued_tokens),
}
# Each with its field of SloStatus.
_SLO_GAUGES = {
    "ttft_seconds": ("The objective for the time to first token, before the prefill factor", "ttft_s"),
    "tpot_seconds": ("The objective for the time per output token", "tpot_s"),
    "prefill_factor": ("How many times its uncached prefill a prompt adds to its TTFT", "prefill_factor"),
    "share": ("The share of interactive requests that should meet the SLO", "share"),
    "attainment": ("The share that met it in the last five minutes, if there were any", "attainment"),
}
_REPLICA_GAUGES: dict[str, tuple[str, Callable[[ReplicaStatus], float]]] = {
    "utilization_percent": ("Use of its fullest resource", lambda r: r.utilization),
    "queued_tokens": ("Prompt tokens not yet prefilled", lambda r: r.load.queued_tokens),
    "free_blocks": ("KV cache blocks that no sequence holds", lambda r: r.load.free_blocks),
    "total_blocks": ("Usable KV cache blocks", lambda r: r.info.capacity.total_blocks),
    "seq_headroom": ("Room left under max_num_seqs", lambda r: r.load.seq_headroom),
    "running": ("Sequences in the batch", lambda r: r.load.running),
    "restarts": ("Times that its supervisor has launched it again", lambda r: r.restarts),
}
_REPLICA_COUNTERS: dict[str, tuple[str, Callable[[ReplicaStatus], float]]] = {
    "served_requests": ("Requests answered in full", lambda r: r.load.served),
    "prefilled_tokens": ("Prompt tokens computed", lambda r: r.load.prefilled_tokens),
    "cached_tokens": ("Prompt tokens that came from the prefix cache", lambda r: r.load.cached_tokens),
    "host_cached_tokens": ("Those of them that came from its host memory", lambda r: r.load.host_tokens),
    "peer_cached_tokens": ("Those of them that came from another replica", lambda r: r.load.peer_tokens),
    "decoded_tokens": ("Output tokens", lambda r: r.load.decoded_tokens),
}


class Gauges:
    """The scheduler's last answer about models and replicas, offered as metrics."""

    def __init__(self, control: Control, metrics: Metrics) -> None:
        self._control = control
        self._models: list[ModelStatus] = []
        self._replicas: list[ReplicaStatus] = []
        self._answered = False
        self._verdict = judge(Sight(None))
        description = "1 if the scheduler answers this shim"
        metrics.add(Reading("dpmesh.scheduler.up", description, (), lambda: [((), int(self._answered))]))
        metrics.add(Reading("dpmesh.health", "1 for the fleet's health, or 0", ("health",), self._healths))
        description, labels = "1 for each reason that it is not `ok`", ("reason", "model", "replica")
        metrics.add(Reading("dpmesh.problem", description, labels, self._problems))
        for name, (description, of_model) in _MODEL_GAUGES.items():
            read = partial(self._each_model, of_model)
            metrics.add(Reading(f"dpmesh.model.{name}", description, ("model",), read))
        for name, (description, field) in _SLO_GAUGES.items():
            metrics.add(
                Reading(f"dpmesh.slo.{name}", description, ("model",), partial(self._each_slo, field))
            )
        description = "Interactive requests: `met`, `missed_ttft`, `missed_tpot` or `refused`"
        metrics.add(Reading("dpmesh.slo.requests", description, ("model", "verdict"), self._verdicts, True))
        for name, (description, of_replica) in (_REPLICA_GAUGES | _REPLICA_COUNTERS).items():
            read, keys = partial(self._each_replica, of_replica), ("model", "replica")
            metrics.add(Reading(f"dpmesh.replica.{name}", description, keys, read, name in _REPLICA_COUNTERS))
        description, of_state = "1 for the state that it is in", ("model", "replica", "host", "state")
        metrics.add(Reading("dpmesh.replica.state", description, of_state, self._states))

    async def refresh(self) -> None:
        """Asks the scheduler, for an exporter that pushes."""
        try:
            async with asyncio.timeout(ANSWER_LIMIT_S):
                self.show(Sight(await self._control.overview()))
        except (MeshError, TimeoutError):
            self.show(Sight(None, "the scheduler does not answer"))

    def show(self, sight: Sight) -> None:
        overview = None if sight.unheard else sight.overview
        self._models = list(overview.models) if overview else []
        self._replicas = [activity.status for activity in overview.replicas] if overview else []
        self._answered, self._verdict = bool(overview), judge(sight)

    def _healths(self) -> Iterator[tuple[Labels, float]]:
        return (((health,), int(health == self._verdict.health)) for health in HEALTHS)

    def _problems(self) -> Iterator[tuple[Labels, float]]:
        problems = self._verdict.problems
        return (((each.reason, *about), 1) for each in problems for about in each.about or [("", "")])

    def _each_model(self, read: Callable[[ModelStatus], float]) -> Iterator[tuple[Labels, float]]:
        return (((model.model,), +read(model)) for model in self._models)  # + makes a number of a bool

    def _each_slo(self, name: str) -> Iterator[tuple[Labels, float]]:
        may_be_unset = SloStatus.DESCRIPTOR.fields_by_name[name].has_presence
        for model in self._models:
            if model.HasField("slo") and (not may_be_unset or model.slo.HasField(name)):  # type: ignore[arg-type]
                yield (model.model,), getattr(model.slo, name)

    def _verdicts(self) -> Iterator[tuple[Labels, float]]:
        return (
            ((m.model, each), count) for m in self._models for each, count in sorted(m.slo.verdicts.items())
        )

    def _each_replica(self, read: Callable[[ReplicaStatus], float]) -> Iterator[tuple[Labels, float]]:
        return (((replica.info.models[0], replica.info.id), read(replica)) for replica in self._replicas)

    def _states(self) -> Iterator[tuple[Labels, float]]:
        return (((r.info.models[0], r.info.id, r.info.host, state_name(r.state)), 1) for r in self._replicas)
