"""Puts the scheduler's overview in words and plain values, which `dpctl top` and the dashboard both show."""

from typing import Any

from dpmesh._errors import one_line
from dpmesh._lifecycle import FAULTY
from dpmesh.client._health import (
    Diagnosis,
    Sight,
    enum_name,
    is_broken,
    is_missed,
    is_recovering,
    judge,
    role_name,
)
from dpmesh.client._health import state_name as state_name
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1 import monitor_pb2 as pb

Row = dict[str, Any]

_SERIES = (
    "time_s",
    "requests_per_s",
    "output_tokens_per_s",
    "prefilled_tokens_per_s",
    "queued_requests",
    "running",
)
_OPTIONAL_SERIES = ("first_token_p50_s", "first_token_p95_s")
_HIDDEN_ERROR = "an error that only the mesh token shows"


def describe(sight: Sight, *, with_errors: bool = True) -> Row:
    """Every string in it is one line that a terminal will not act on. An error can quote a prompt."""
    overview, verdict = sight.overview or pb.Overview(), judge(sight)
    samples = overview.samples
    series: Row = {name: [round(getattr(s, name), 1) for s in samples] for name in _SERIES}
    for name in _OPTIONAL_SERIES:
        series[name] = [round(getattr(s, name), 4) if s.HasField(name) else None for s in samples]  # type: ignore[arg-type]
    return {
        "time_s": overview.time_s,
        **health_row(verdict),
        "summary": verdict.summary,
        "warnings": [
            each.detail if with_errors else _plain(each.text) for each in verdict.problems if each.detail
        ],
        "models": list(map(_model, overview.models)),
        "replicas": [_replica(replica, with_errors) for replica in overview.replicas],
        "lost": [
            {"id": _plain(i.id), "model": _plain(i.models[0]), "host": _plain(i.host)} for i in overview.lost
        ],
        "events": [_event(event, with_errors) for event in overview.events],
        "series": series,
    }


def health_row(verdict: Diagnosis) -> Row:
    return {
        "health": verdict.health,
        "reasons": list(dict.fromkeys(each.reason for each in verdict.problems)),
    }


def model_row(model: fleet.ModelStatus) -> Row:
    resource = enum_name(fleet.Resource, model.limiting_resource, "RESOURCE_")
    return {
        "model": model.model,
        "aliases": list(model.aliases),
        "replicas": model.replicas,
        "ready_replicas": model.ready_replicas,
        "wanted_replicas": model.wanted_replicas,
        "min_replicas": model.min_replicas,
        "max_replicas": model.max_replicas,
        "full": model.full,
        "utilization": model.utilization,
        "limiting_resource": resource if model.limiting_resource else None,
        "running": model.running,
        "queued_requests": model.queued_requests,
        "queued_tokens": model.queued_tokens,
        "slo": slo_row(model.slo) if model.HasField("slo") else None,
    }


def slo_row(slo: fleet.SloStatus) -> Row:
    return {
        "ttft_s": slo.ttft_s if slo.HasField("ttft_s") else None,
        "tpot_s": slo.tpot_s if slo.HasField("tpot_s") else None,
        "share": slo.share,
        "prefill_factor": slo.prefill_factor,
        "stated": list(map(_plain, slo.stated)),
        "attainment": slo.attainment if slo.HasField("attainment") else None,
        "recent_requests": slo.recent_requests,
        "missed": is_missed(slo),
        "verdicts": {_plain(verdict): count for verdict, count in sorted(slo.verdicts.items())},
        "unattainable": _plain(slo.unattainable) or None,
    }


def cached_row(load: fleet.Load) -> dict[str, int]:
    """Where a replica's cached prompt tokens have come from, since it started."""
    gpu = max(0, load.cached_tokens - load.host_tokens - load.peer_tokens)
    return {"gpu": gpu, "host": load.host_tokens, "peer": load.peer_tokens}


def _model(model: fleet.ModelStatus) -> Row:
    names = {"model": _plain(model.model), "aliases": list(map(_plain, model.aliases))}
    return model_row(model) | names | {"full": model.full and model.ready_replicas > 0}


def _replica(activity: pb.ReplicaActivity, with_errors: bool) -> Row:
    status = activity.status
    info, load, state = status.info, status.load, state_name(status.state)
    blocks, has_hits = info.capacity.total_blocks, activity.HasField("cache_hit_percent")
    return {
        "id": _plain(info.id),
        "model": _plain(info.models[0]),
        "host": _plain(info.host),
        "engine": _plain(info.engine),
        "role": role_name(info.role),
        "state": state,
        "broken": is_broken(status),
        "recovering": is_recovering(status),
        "utilization": status.utilization,
        "running": load.running,
        "queued_tokens": load.queued_tokens,
        "kv_percent": round(100 * (1 - load.free_blocks / blocks), 1) if blocks else None,
        "seq_headroom": load.seq_headroom,
        "output_tokens_per_s": round(activity.output_tokens_per_s, 1),
        "cache_hit_percent": round(activity.cache_hit_percent, 1) if has_hits else None,
        "cached_tokens": cached_row(load),
        "restarts": status.restarts,
        "last_error": "" if status.restart_ordered else _error(status.last_error, with_errors),
        "waiting_for": _plain(status.waiting_for),
    }


def _event(event: pb.FleetEvent, with_errors: bool) -> Row:
    kind, state = enum_name(pb.FleetEventKind, event.kind, "FLEET_EVENT_KIND_"), state_name(event.state)
    model, ids = _plain(event.model), list(map(_plain, event.replica_ids))
    who = ids[0] if event.replicas == 1 else f"{event.replicas} replicas of {model}"
    text = {
        "scheduler_started": "the scheduler started",
        "state_changed": f"{who}: {state.replace('_', ' ')}",
        "restarted": f"{who}: launched again",
        "left": f"{who}: {'vanished without being stopped' if event.lost else 'left the mesh'}",
        "queue_formed": f"requests for {model} began to wait",
        "queue_cleared": f"requests for {model} no longer wait",
    }.get(kind, f"event {kind}")
    cause = "as ordered" if event.ordered else _error(event.cause, with_errors)
    return {
        "time_s": event.time_s,
        "kind": kind,
        "replica_ids": ids,
        "bad": not event.ordered and (bool(cause) or event.lost or event.state in FAULTY),
        "text": f"{text} ({cause})" if cause else text,
    }


def _error(text: str, shown: bool) -> str:
    return _plain(text.partition("\n")[0]) if shown or not text else _HIDDEN_ERROR


def _plain(text: str) -> str:
    return text if len(text) < 100 and text.isprintable() else one_line(text)
