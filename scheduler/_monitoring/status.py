"""Reports the status of each replica, and answers "is it full?" for each model."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

from dpmesh._lifecycle import DOZING, RESTARTING, RESTING, STARTING, UNRESPONSIVE
from dpmesh.scheduler._fleet.datastore import Datastore
from dpmesh.scheduler._queueing.queue import ModelQueue
from dpmesh.scheduler._request import QueueEntry, Request
from dpmesh.scheduler._routing.candidate import RoutingContext
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.fleet_pb2 import ModelStatus, ReplicaStatus

_RESOURCES = (fleet.RESOURCE_SEQUENCES, fleet.RESOURCE_KV_CACHE, fleet.RESOURCE_PREFILL)  # as in `shares`
_SMALLEST_REQUEST = QueueEntry(Request(like_outputs=[1]))


def replica_statuses(datastore: Datastore) -> list[ReplicaStatus]:
    """A replica's heartbeats override its supervisor's word, and its load includes its unseen leases."""
    found = {status.info.id: _supervised(status) for status in datastore.reported()}
    for replica_id, endpoint in datastore.endpoints.items():
        load = endpoint.load
        status = ReplicaStatus(info=endpoint.info, state=endpoint.state, load=load.reported)
        status.utilization = round(100 * max(load.shares()), 1)
        status.load.queued_tokens, status.load.seq_headroom = load.queued_tokens, load.seq_headroom
        status.load.waiting = load.sequences - load.reported.running
        if reported := found.get(replica_id):
            status.supervised, status.restarts = True, reported.restarts
            # Its supervisor has yet to see this exit, and still gives the cause of the one before.
            if not (endpoint.state == RESTARTING and reported.has_started):
                status.last_error, status.restart_ordered = reported.last_error, reported.restart_ordered
        found[replica_id] = status
    return [found[replica_id] for replica_id in sorted(found)]


def _supervised(reported: ReplicaStatus) -> ReplicaStatus:
    """How it stands while it sends no heartbeat. One that had started is frozen or cut off."""
    status = ReplicaStatus(supervised=True)
    status.MergeFrom(reported)
    if status.state == STARTING and status.has_started:
        status.state = UNRESPONSIVE
    return status


def model_statuses(datastore: Datastore, queues: Mapping[str, ModelQueue]) -> list[ModelStatus]:
    by_model = defaultdict[str, list[ReplicaStatus]](list, {model: [] for model in datastore.desired})
    for replica in replica_statuses(datastore):
        by_model[replica.info.models[0]].append(replica)
    return [_model_status(datastore, queues, model, by_model[model]) for model in sorted(by_model)]


def _model_status(
    datastore: Datastore, queues: Mapping[str, ModelQueue], model: str, replicas: list[ReplicaStatus]
) -> ModelStatus:
    desired, served = datastore.desired.get(model) or ModelStatus(), datastore.served(model)
    names = {name for replica in replicas for name in replica.info.models}
    aliases = sorted(names.union(() if served.ready else desired.aliases) - {model})
    own = [queues[name] for name in (model, *aliases) if name in queues]
    trial = RoutingContext(_SMALLEST_REQUEST, served, 0, {})
    trial.match.tokens = 1
    status = ModelStatus(
        model=model,
        aliases=aliases,
        replicas=len(replicas),
        ready_replicas=len(served.ready),
        paused_replicas=sum(replica.state in RESTING and replica.state != DOZING for replica in replicas),
        dozing_replicas=sum(replica.state == DOZING for replica in replicas),
        max_model_len=min((r.info.capacity.max_model_len for r in replicas if r.state in RESTING), default=0),
        wanted_replicas=desired.wanted_replicas,
        min_replicas=desired.min_replicas,
        max_replicas=desired.max_replicas,
        slo=desired.slo if desired.HasField("slo") else None,
        full=bool(own) or not any(trial.assess(endpoint).fits for endpoint in served.starters),
        queued_requests=sum(map(len, own)),
        queued_tokens=sum(queue.prompt_tokens for queue in own) + sum(r.load.queued_tokens for r in replicas),
        running=sum(replica.load.running for replica in replicas),
    )
    if shares := [endpoint.load.shares() for endpoint in served.ready]:
        status.utilization = round(100 * fmean(map(max, shares)), 1)
        status.max_model_len = min(endpoint.load.max_model_len for endpoint in served.ready)
        highest, resource = max(zip(map(sum, zip(*shares, strict=True)), _RESOURCES, strict=True))
        if highest > 0:
            status.limiting_resource = resource
    return status
