"""Turns an operator's order to pause, sleep, resume or update into a model's next `WeightsSpec`."""

from dpmesh._errors import invalid
from dpmesh._requests import new_id
from dpmesh.v1 import weights_pb2 as pb

MAX_SOURCE_CHARS = 1024


def pause(spec: pb.WeightsSpec, mode: pb.PauseMode.ValueType) -> None:
    _set_mode(spec, mode)
    spec.paused = True


def sleep(spec: pb.WeightsSpec, request: pb.SleepRequest) -> None:
    if request.level > 2:
        raise invalid("the level of a sleep must be 1 or 2")
    pause(spec, request.mode)
    spec.sleep_level, spec.weights_awake = request.level or 1, False


def resume(spec: pb.WeightsSpec, request: pb.ResumeRequest) -> None:
    if request.only_weights:
        spec.weights_awake = bool(spec.sleep_level)
    else:
        spec.paused = spec.weights_awake = spec.receiving = False
        spec.sleep_level = 0


def check_update(spec: pb.WeightsSpec, request: pb.UpdateWeightsRequest) -> None:
    if not request.HasField("receiving"):
        if not (0 < len(request.source) <= MAX_SOURCE_CHARS and request.source.isprintable()):
            raise invalid(f"the weights' source must be from 1 to {MAX_SOURCE_CHARS} printable characters")
    elif request.receiving and spec.sleep_level and not spec.weights_awake:
        raise invalid(f"{spec.model!r} is asleep; wake its weights before a trainer sends new ones")
    elif not request.receiving and not spec.receiving:
        raise invalid(f"no trainer has begun to send weights to {spec.model!r}")


def update(spec: pb.WeightsSpec, request: pb.UpdateWeightsRequest, identity: int) -> None:
    check_update(spec, request)
    _set_mode(spec, request.mode)
    spec.receiving = request.receiving
    if not request.receiving:
        spec.version, spec.source, spec.identity = spec.version + 1, request.source, identity
        if spec.mode != pb.PAUSE_MODE_KEEP:
            spec.lineage = new_id()


def restore(spec: pb.WeightsSpec, earlier: pb.WeightsSpec) -> None:
    """Takes the weights of `earlier`, and stays as paused as it is."""
    spec.version, spec.source = earlier.version, earlier.source
    spec.identity, spec.lineage = earlier.identity, earlier.lineage


def shelve(spec: pb.WeightsSpec, revision: int) -> None:
    """A rollout brings other weights, over which its replicas must not load an earlier update."""
    restore(spec.shelved, spec)
    restore(spec, pb.WeightsSpec())
    spec.shelved_for = revision


def unshelve(spec: pb.WeightsSpec, revision: int) -> None:
    """The rollout has ended at this revision. If that is not its own, it was rolled back."""
    if revision != spec.shelved_for:
        restore(spec, spec.shelved)
    spec.ClearField("shelved")
    spec.shelved_for = 0


def _set_mode(spec: pb.WeightsSpec, mode: pb.PauseMode.ValueType) -> None:
    is_stopped = spec.paused or spec.receiving
    if mode not in pb.PauseMode.values():
        raise invalid(f"{mode} is not a mode of pausing")
    if is_stopped and (spec.mode, mode) == (pb.PAUSE_MODE_KEEP, pb.PAUSE_MODE_WAIT):
        raise invalid(
            f"{spec.model!r} is paused with its requests kept, so they cannot finish; resume it first"
        )
    spec.mode = mode or (spec.mode if is_stopped else pb.PAUSE_MODE_WAIT)
