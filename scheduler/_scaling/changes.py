"""Turns an operator's request into a model's next spec, or refuses it."""

from collections.abc import Mapping

from dpmesh._config import slo
from dpmesh._config.flags import flag_key
from dpmesh._errors import invalid
from dpmesh._limits import MAX_REPLICAS, MAX_WAIT_S, READY_TIMEOUT_S
from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._scaling.rollout import combined, ended
from dpmesh.v1 import operations_pb2 as pb
from dpmesh.v1.spec_pb2 import ModelSpec, Revision, SloSpec

MAX_REVISION_BYTES = 64 << 10


def check_changeable(progress: pb.ModelProgress, endpoints: Mapping[str, Endpoint]) -> None:
    name = progress.spec.name
    if not progress.supervisors:
        raise invalid(
            f"the replicas of {name!r} have no supervisor: change them where they were started, "
            "or run them with `dpctl up --join`"
        )
    for unit in progress.units:
        ids = unit.replica_ids
        if any(endpoints[key].info.rank.size > len(ids) for key in ids if key in endpoints):
            raise invalid(f"a group of {name!r} spans hosts: change it by restarting `dpctl up` on each")


def scaled(spec: ModelSpec, progress: pb.ModelProgress, request: pb.ScaleRequest) -> ModelSpec:
    if request.reset:
        spec.ClearField("scaling")
        return spec
    scaling = spec.scaling
    scaling.CopyFrom(progress.scaling)
    for field, value in request.ListFields():
        if field.name in scaling.DESCRIPTOR.fields_by_name:
            setattr(scaling, field.name, value)
    if scaling.min_replicas > scaling.max_replicas:
        raise invalid(
            f"the minimum of {scaling.min_replicas} replica(s) would be above the maximum of "
            f"{scaling.max_replicas}; give both"
        )
    if scaling.max_replicas > MAX_REPLICAS:
        raise invalid(f"a model can have at most {MAX_REPLICAS} replicas")
    if not 1 <= scaling.scale_down_after_s <= MAX_WAIT_S:
        raise invalid(f"scale_down_after_s must be from 1 to {MAX_WAIT_S}")
    return spec


def restated(spec: SloSpec, request: pb.SetSloRequest) -> SloSpec:
    if fault := slo.fault(request.changes):
        raise invalid(fault)
    earlier = {} if request.reset else slo.from_proto(spec.stated)
    spec.stated.CopyFrom(slo.to_proto(earlier | slo.from_proto(request.changes)))
    return spec


def rolled(spec: ModelSpec, request: pb.RolloutRequest) -> ModelSpec:
    if request.abort:
        if not spec.HasField("previous"):
            raise invalid(f"no rollout of {spec.name!r} is under way")
        return ended(spec, "an operator aborted it")
    if spec.HasField("previous"):
        raise invalid(f"a rollout of {spec.name!r} is under way; wait for it, or end it with --abort")
    revision = combined(Revision() if request.reset else spec.revision, request.changes)
    revision.id, revision.ready_timeout_s = spec.version, revision.ready_timeout_s or READY_TIMEOUT_S
    _check(revision, request.changes)
    spec.previous.CopyFrom(spec.revision)
    spec.revision.CopyFrom(revision)
    spec.rollout_error = ""
    return spec


def _check(revision: Revision, changes: Revision) -> None:
    if revision.ByteSize() > MAX_REVISION_BYTES:
        raise invalid(f"the weights' name and the flags are over the limit of {MAX_REVISION_BYTES >> 10} KiB")
    if any("\0" in word for word in (revision.weights, *revision.flags)) or revision.weights.startswith("-"):
        raise invalid("a command line cannot hold a NUL, nor a name of weights that starts with a dash")
    if not all(map(flag_key, (*changes.flags[:1], *changes.without))):
        raise invalid("the flags must start with the name of one, such as --max-model-len")
    if not 0 < revision.ready_timeout_s <= MAX_WAIT_S:
        raise invalid(f"ready_timeout_s must be from 0 to {MAX_WAIT_S}")
