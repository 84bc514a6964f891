"""`dpctl scale`."""

from argparse import Namespace

from dpmesh._cli import access, tables
from dpmesh._cli.following import counts_row, following, note
from dpmesh._errors import StartError
from dpmesh._lifecycle import CANNOT_START, SETTLED
from dpmesh.client._control import Control
from dpmesh.v1.operations_pb2 import ModelProgress

_COLUMNS = {
    "MODEL": "{model}",
    "READY": "{ready_replicas}",
    "WANTED": "{wanted_replicas}",
    "MIN": "{min_replicas}",
    "MAX": "{max_replicas}",
    "SCALE-DOWN-AFTER": "{scale_down_after_s:g} s",
}


async def scale(args: Namespace) -> None:
    bounds = {
        "min_replicas": args.min_replicas,
        "max_replicas": args.max_replicas,
        "scale_down_after_s": args.scale_down_after,
    }
    ways = [args.replicas is not None, any(value is not None for value in bounds.values()), args.reset]
    if sum(ways) > 1:
        args.parser.error("give only one of N, the bounds and --reset")
    async with access.control(args) as control:
        if any(ways):
            progress = await control.scale(args.model, args.replicas, **bounds, reset=args.reset)
        else:
            progress = await control.progress(args.model)
        if progress.supervisors and progress.wanted_replicas > progress.room:
            note(f"There is room for {progress.room} now; the others will wait for GPUs.")
        if args.wait:
            progress = await _until_scaled(control, progress)
    tables.show([counts_row(progress)], _COLUMNS, args.output)


async def _until_scaled(control: Control, first: ModelProgress) -> ModelProgress:
    async for progress in following(control, first):
        if broken := [unit for unit in progress.units if unit.state in CANNOT_START and not unit.leaving]:
            raise StartError(f"replica {broken[0].id} failed: {broken[0].failure}")
        wanted = max(0, progress.wanted_replicas - progress.unsupervised_replicas)
        if len(progress.units) == wanted and all(
            u.state in SETTLED and not u.leaving for u in progress.units
        ):
            break
    return progress
