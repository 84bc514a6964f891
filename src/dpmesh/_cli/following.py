"""Follows a model's progress, for `dpctl scale` and `dpctl rollout`."""

import asyncio
import sys
from collections.abc import AsyncIterator

from dpmesh._cli import tables
from dpmesh._errors import MeshError, StartError, one_line
from dpmesh._lifecycle import READY
from dpmesh.client._control import Control
from dpmesh.v1.error_pb2 import MODEL_NOT_FOUND
from dpmesh.v1.operations_pb2 import ModelProgress

_POLL_INTERVAL_S = 0.2
_OUTAGE_LIMIT_S = 60.0


async def following(control: Control, progress: ModelProgress) -> AsyncIterator[ModelProgress]:
    """It outlasts a restart of the scheduler, as the work does."""
    name, supervised = progress.spec.name, progress.supervisors
    while True:
        yield progress
        give_up_at = asyncio.get_running_loop().time() + _OUTAGE_LIMIT_S
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            try:
                progress = await control.progress(name)
            except MeshError as error:
                if not error.retryable and error.reason != MODEL_NOT_FOUND:
                    raise
                missing = error.message
            else:
                if progress.supervisors or not supervised:
                    break
                missing = f"the supervisors of {name!r} have gone"
            if asyncio.get_running_loop().time() > give_up_at:
                raise StartError(missing)


def counts_row(progress: ModelProgress) -> tables.Row:
    ready = sum(unit.state == READY for unit in progress.units)
    return {
        "model": progress.spec.name,
        "ready_replicas": ready + progress.unsupervised_replicas,
        "wanted_replicas": progress.wanted_replicas,
        "min_replicas": progress.scaling.min_replicas,
        "max_replicas": progress.scaling.max_replicas,
        "scale_down_after_s": progress.scaling.scale_down_after_s,
    }


def note(text: str) -> None:
    print(one_line(text), file=sys.stderr, flush=True)
