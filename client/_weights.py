"""Finds the models whose replicas have different weights, so that an answer depends on which one gives it."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from dpmesh._errors import MeshError, one_line
from dpmesh._lifecycle import RESTING
from dpmesh.client._control import Control
from dpmesh.v1.fleet_pb2 import ReplicaInfo
from dpmesh.v1.monitor_pb2 import Overview

HEARD_WITHIN_S = 1.0  # by when the scheduler has a replica's first heartbeat since it loaded
_NAMED_SETS = 3


def mixed_weights(overview: Overview) -> dict[str, str]:
    """One line for each such model. A rollout mixes them on purpose."""
    by_model = defaultdict[str, list[ReplicaInfo]](list)
    for info in (
        activity.status.info for activity in overview.replicas if activity.status.state not in RESTING
    ):
        if info.weights and info.models[0] not in overview.rolling_out:
            by_model[info.models[0]].append(info)
    found = {model: _sets(infos) for model, infos in sorted(by_model.items())}
    return {model: _words(model, sets) for model, sets in found.items() if len(sets) > 1}


async def mixed_weights_warning(control: Control, replica_ids: Sequence[str]) -> str | None:
    """What to tell whoever has just brought these replicas, which have loaded, into a mesh."""
    with suppress(MeshError):
        overview = await control.overview()
        infos = (activity.status.info for activity in overview.replicas)
        own = {info.models[0] for info in infos if info.id in replica_ids}
        if lines := [line for model, line in mixed_weights(overview).items() if model in own]:
            return one_line("; ".join(lines))
    return None


def _sets(infos: Sequence[ReplicaInfo]) -> list[list[ReplicaInfo]]:
    """An attached server tells only the name of its weights, so it goes with any that have that name."""
    sets: dict[int | str, list[ReplicaInfo]] = {}
    by_name: dict[str, int | str] = {}
    for info in sorted(infos, key=lambda info: info.engine == "attached"):
        name = _last_name(info.source)
        key = by_name.setdefault(name, name if info.engine == "attached" else info.weights)
        sets.setdefault(key if info.engine == "attached" else info.weights, []).append(info)
    return sorted(sets.values(), key=len, reverse=True)


def _last_name(source: str) -> str:
    """The same for a name on the Hub, its folder in the Hub's cache, and a copy of it."""
    return source.partition("/snapshots/")[0].rstrip("/").replace("--", "/").rpartition("/")[2].lower()


def _words(model: str, sets: Sequence[Sequence[ReplicaInfo]]) -> str:
    sources = [infos[0].source for infos in sets]
    parts = []
    for first, *others in sets[:_NAMED_SETS]:
        is_telling = first.source and sources.count(first.source) == 1
        name = first.source if is_telling else f"{first.source} ({first.weights >> 32:08x})".lstrip()
        parts.append(f"{name} on {first.id}" + (f" and {len(others)} more" if others else ""))
    rest = f", and {len(sets) - _NAMED_SETS} others" if len(sets) > _NAMED_SETS else ""
    return one_line(f"model {model!r} is served by different weights: {', '.join(parts)}{rest}")
