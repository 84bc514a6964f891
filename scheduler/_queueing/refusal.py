"""Decides whether a request may wait for its model, and words the reason if it may not."""

from collections.abc import Collection
from difflib import get_close_matches
from itertools import islice

from dpmesh._lifecycle import AWAITED, RESTARTING
from dpmesh.scheduler._fleet.datastore import Datastore
from dpmesh.v1 import error_pb2 as errors

_COMPARED_NAMES = 100  # each takes about 50 microseconds


def refusal(datastore: Datastore, model: str, weights: int = 0) -> errors.Error | None:
    """Why a request for `model` should not wait, or None if a replica may yet take it."""
    error = _refusal(datastore, model, weights)
    if error and datastore.settling and error.reason != errors.INVALID_REQUEST:
        return _not_ready("it is waiting for the fleet to join")
    return error


def expected_names(datastore: Datastore) -> list[str]:
    """The names that have no ready replica, and whose requests may wait for one."""
    names = datastore.names() | datastore.missing.names()
    return sorted(
        name for name in names if not datastore.served(name).ready and not _refusal(datastore, name)
    )


def _refusal(datastore: Datastore, model: str, weights: int = 0) -> errors.Error | None:
    if ready := datastore.served(model).ready:
        if weights and all(endpoint.info.weights != weights for endpoint in ready):
            return _no_replica(f"the stream's replica was lost, and no other has its weights of {model!r}")
        return None
    if any(endpoint.awaited for endpoint in datastore.served(model).endpoints.values()):
        return None
    if model in datastore.unloadable:
        return _no_replica(f"no replica can load adapter {model!r}; see `dpctl lora list`")
    if (base := datastore.bases.get(model)) and base not in datastore.bases:
        return _refusal(datastore, base)
    # A heartbeat overrides a supervisor's word, but one that drains to restart says only that it drains.
    if model in datastore.awaited or any(
        state == RESTARTING or (state in AWAITED and key not in datastore.endpoints)
        for key, state in datastore.supervised.get(model, {}).items()
    ):
        return None
    if absences := datastore.missing.of(model):
        # A client may well reach one that was serving, so it is told to try. For any other, it can only wait.
        if any(absence.serving for absence in absences):
            return _not_ready(f"it has lost touch with the replicas of {model!r}")
        return None
    if model in datastore.desired and not datastore.desired[model].max_replicas:
        return _no_replica(f"model {model!r} is scaled to zero; give it replicas with `dpctl scale`")
    served = datastore.names()
    if model in served or model in datastore.once_served or model in datastore.desired:
        return _no_replica(f"model {model!r} has no ready replica; see `dpctl replicas list`")
    if not served and not (model and datastore.once_served):
        return _no_replica("no replica has joined the mesh")
    if not model:
        message = f"name a model; the mesh serves {_some(served, model)}"
        return errors.Error(reason=errors.INVALID_REQUEST, message=message)
    message = f"model {model[:100]!r} does not exist; the mesh serves {_some(served, model)}"
    return errors.Error(reason=errors.MODEL_NOT_FOUND, message=message)


def _no_replica(message: str) -> errors.Error:
    return errors.Error(reason=errors.NO_REPLICA, message=message)


def _not_ready(why: str) -> errors.Error:
    return errors.Error(reason=errors.NO_SCHEDULER, message=f"the scheduler is not ready: {why}")


def _some(names: Collection[str], like: str) -> str:
    if len(names) <= 5:
        return ", ".join(map(repr, sorted(names))) or "none now"
    close = get_close_matches(like[:100], islice(names, _COMPARED_NAMES), 5, cutoff=0)
    return ", ".join(map(repr, close)) + " and others"
