"""Decides whether a request may wait for its model, and words the reason if it may not."""

from collections.abc import Collection
from difflib import get_close_matches
from itertools import islice

from dpmesh.scheduler._fleet.datastore import Roster
from dpmesh.v1 import error_pb2 as errors
from dpmesh.v1 import fleet_pb2 as fleet

_COMPARED_NAMES = 100  # each takes about 50 microseconds
_MAY_SERVE_SOON = frozenset(
    {
        fleet.REPLICA_STATE_READY,
        fleet.REPLICA_STATE_PENDING,
        fleet.REPLICA_STATE_STARTING,
        fleet.REPLICA_STATE_LOADING,
        fleet.REPLICA_STATE_RESTARTING,
        fleet.REPLICA_STATE_UNRESPONSIVE,
        fleet.REPLICA_STATE_UNHEALTHY,
    }
)


def refusal(roster: Roster, model: str, weights: int = 0) -> errors.Error | None:
    """Why a request for `model` should not wait, or None if a replica may yet take it."""
    if ready := roster.pool(model).ready:
        if weights and all(member.info.weights != weights for member in ready):
            return _no_replica(f"the stream's replica was lost, and no other has its weights of {model!r}")
        return None
    if any(member.state in _MAY_SERVE_SOON for member in roster.pool(model).members.values()):
        return None
    if model in roster.unloadable:
        return _no_replica(f"no replica can load adapter {model!r}; see `dpctl lora list`")
    if (base := roster.bases.get(model)) and base not in roster.bases:
        return refusal(roster, base)
    # A heartbeat overrides a supervisor's word, but one that drains to restart says only that it drains.
    if model in roster.awaited or any(
        state == fleet.REPLICA_STATE_RESTARTING or (state in _MAY_SERVE_SOON and key not in roster.members)
        for key, state in roster.supervised.get(model, {}).items()
    ):
        return None
    if model in roster.wanted and not roster.wanted[model].max_replicas:
        return _no_replica(f"model {model!r} is scaled to zero; give it replicas with `dpctl scale`")
    served = roster.names()
    if model in served or model in roster.once_served or model in roster.wanted:
        return _no_replica(f"model {model!r} has no ready replica; see `dpctl replicas list`")
    if not served and not (model and roster.once_served):
        return _no_replica("no replica has joined the mesh")
    if not model:
        message = f"name a model; the mesh serves {_some(served, model)}"
        return errors.Error(reason=errors.INVALID_REQUEST, message=message)
    message = f"model {model[:100]!r} does not exist; the mesh serves {_some(served, model)}"
    return errors.Error(reason=errors.MODEL_NOT_FOUND, message=message)


def _no_replica(message: str) -> errors.Error:
    return errors.Error(reason=errors.NO_REPLICA, message=message)


def _some(names: Collection[str], like: str) -> str:
    if len(names) <= 5:
        return ", ".join(map(repr, sorted(names))) or "none now"
    close = get_close_matches(like[:100], islice(names, _COMPARED_NAMES), 5, cutoff=0)
    return ", ".join(map(repr, close)) + " and others"
