"""`dpctl pause`, `resume`, `sleep`, `wake` and `weights`."""

from argparse import Namespace
from collections.abc import Awaitable, Callable

from dpmesh._cli import access, tables
from dpmesh._errors import StartError
from dpmesh.client._control import Control
from dpmesh.v1.weights_pb2 import WeightsStatus


async def pause(args: Namespace) -> None:
    await _order(args, lambda control: control.pause(args.model or "", mode=args.mode))


async def sleep(args: Namespace) -> None:
    await _order(args, lambda control: control.sleep(args.model or "", level=args.level, mode=args.mode))


async def resume(args: Namespace) -> None:
    await _order(args, lambda control: control.resume(args.model or ""))


wake = resume


async def update(args: Namespace) -> None:
    await _order(
        args, lambda control: control.update_weights(args.source, model=args.model or "", mode=args.mode)
    )


async def show(args: Namespace) -> None:
    await _order(args, lambda control: control.weights(args.model or ""))


async def _order(args: Namespace, call: Callable[[Control], Awaitable[WeightsStatus]]) -> None:
    async with access.control(args) as control:
        status = await call(control)
    spec, errors = status.spec, dict(sorted(status.errors.items()))
    state = "asleep" if spec.sleep_level else "paused" if spec.paused or spec.receiving else "serving"
    row = {
        "model": spec.model,
        "state": state,
        "version": spec.version,
        "source": spec.source or None,
        "done": list(status.done),
        "pending": list(status.pending),
        "errors": errors,
    }
    origin = f"from {spec.source or 'a trainer'}" if spec.version else "as started"
    later = f"; {len(status.pending)} more will follow" if status.pending else ""
    text = f"{spec.model} is {state} on {len(status.done)} replica(s), at version {spec.version} ({origin})"
    tables.report(row, text + later, args.output)
    for replica_id, why in errors.items():
        raise StartError(f"{len(errors)} replica(s) failed, and take no requests; {replica_id}: {why}")
