"""`dpctl ray up` and `down`: start and stop a mesh whose replicas run on a Ray cluster."""

import asyncio
import os
from argparse import Namespace

from dpmesh._cli import tables
from dpmesh._cli.commands import serve
from dpmesh._errors import StartError, UsageError, one_line
from dpmesh._supervisor.ray.cluster import connected


def _address(args: Namespace) -> str:
    return args.ray_address or os.environ.get("RAY_ADDRESS") or "auto"


async def up(args: Namespace) -> None:
    args.ray_address = _address(args)
    await serve.up(args)


async def down(args: Namespace) -> None:
    async with connected(_address(args)):
        from dpmesh._supervisor.ray.stopping import meshes

        try:
            async with asyncio.timeout(args.timeout):
                running = await meshes()
                chosen = [mesh for mesh in running if args.model in (None, *mesh.models)]
                names = ", ".join(repr(name) for mesh in running for name in mesh.models)
                if running and not chosen:
                    raise UsageError(f"no `dpctl ray up` serves {args.model!r}; the cluster has {names}")
                if len(chosen) > 1 and not args.model:
                    raise UsageError(f"the cluster has several meshes, so name a model: {names}")
                await asyncio.gather(*(mesh.stop() for mesh in chosen))
        except TimeoutError:
            raise StartError(f"`dpctl ray up` has not ended after {args.timeout:g} s") from None
    stopped = [name for mesh in chosen for name in mesh.models]
    text = one_line(f"Stopped {', '.join(stopped)}") if stopped else "No `dpctl ray up` is running."
    tables.report({"stopped": stopped}, text, args.output)
