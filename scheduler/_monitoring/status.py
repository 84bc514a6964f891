"""Answers "is it full?" for each model."""

from collections import defaultdict
from statistics import fmean

from dpmesh.scheduler._core import Core
from dpmesh.scheduler._fleet.endpoint import RESOURCES
from dpmesh.scheduler._request import Ticket
from dpmesh.scheduler._routing.candidate import quote
from dpmesh.v1.fleet_pb2 import ModelStatus, ReplicaStatus
from dpmesh.v1.scheduler_pb2 import StatusResponse

_SMALLEST_REQUEST = Ticket(prompt_tokens=1, tokens=1, like_outputs=[1])


def mesh_status(core: Core) -> StatusResponse:
    by_model = defaultdict[str, list[ReplicaStatus]](list, {model: [] for model in core.datastore.wanted})
    for replica in core.datastore.statuses():
        by_model[replica.info.models[0]].append(replica)
    return StatusResponse(models=[_model_status(core, model, by_model[model]) for model in sorted(by_model)])


def _model_status(core: Core, model: str, replicas: list[ReplicaStatus]) -> ModelStatus:
    wanted = core.datastore.wanted.get(model) or ModelStatus()
    names = {name for replica in replicas for name in replica.info.models}
    aliases = sorted(names.union(() if core.datastore.pool(model).ready else wanted.aliases) - {model})
    queues = [core.queues[name] for name in (model, *aliases) if name in core.queues]
    pool = core.datastore.pool(model)
    ready = pool.ready
    status = ModelStatus(
        model=model,
        aliases=aliases,
        replicas=len(replicas),
        ready_replicas=len(ready),
        wanted_replicas=wanted.wanted_replicas,
        min_replicas=wanted.min_replicas,
        max_replicas=wanted.max_replicas,
        full=bool(queues)
        or not any(quote(_SMALLEST_REQUEST, endpoint, pool, endpoint.heard_at).fits for endpoint in ready),
        queued_requests=sum(map(len, queues)),
        queued_tokens=sum(queue.prompt_tokens for queue in queues)
        + sum(replica.load.queued_tokens for replica in replicas),
        running=sum(replica.load.running for replica in replicas),
    )
    if ready:
        shares = [endpoint.shares() for endpoint in ready]
        status.utilization = round(100 * fmean(map(max, shares)), 1)
        status.max_model_len = min(endpoint.info.capacity.max_model_len for endpoint in ready)
        highest, resource = max(zip(map(sum, zip(*shares, strict=True)), RESOURCES, strict=True))
        if highest > 0:
            status.limiting_resource = resource
    return status
