"""`dpctl ray up` and `down`."""

import asyncio
import os
from argparse import Namespace
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.util import find_spec
from pathlib import Path

from dpmesh._cli import tables
from dpmesh._cli.commands.private import Events
from dpmesh._cli.commands.up import supervise, wanted_models
from dpmesh._cli.progress import Progress
from dpmesh._errors import StartError, UsageError, one_line
from dpmesh._net.address import DEFAULT_SCHEDULER, Address, is_loopback
from dpmesh._supervisor.launcher import Launcher, ModelConfig, Setup
from dpmesh._supervisor.ray.shape import read_shapes


class _RayProgress(Progress):
    def starting(self, launchers: Sequence[Launcher], logs: Path) -> None:
        """Nodes may take minutes to come, or never all come, so the addresses are not left for last."""
        super().starting(launchers, logs)
        if self.endpoints:
            self.tell("Requests wait for the first replica. Ctrl-C or `dpctl ray down` stops it all.\n")
            self._show_usage(self.scheduler, *self.endpoints)
            self.endpoints = None


async def up(args: Namespace) -> None:
    await _supervise(args, _RayProgress(), is_private=False)


async def private(args: Namespace) -> None:
    await _supervise(args, Events(), is_private=True)


async def _supervise(args: Namespace, progress: Progress, *, is_private: bool) -> None:
    if args.advertise:
        raise UsageError("leave out --advertise: each replica gives the address of its own node")
    models = wanted_models(args)
    shapes = read_shapes(models, args.ray_resources or {})  # so that a plain mistake starts nothing
    async with _cluster(args) as own_ip, AsyncExitStack() as stack:
        from dpmesh._supervisor.ray.launcher import RayLauncher, RaySettings
        from dpmesh._supervisor.ray.switch import stoppable

        if not args.listen:
            own = Address(own_ip, 0 if is_private else Address.parse(DEFAULT_SCHEDULER).port)
            args.listen = own if is_loopback(own) else own._replace(host="::" if ":" in own_ip else "0.0.0.0")

        @asynccontextmanager
        async def launching(models: Sequence[ModelConfig], setup: Setup) -> AsyncIterator[Sequence[Launcher]]:
            scheduler = setup.scheduler
            if args.listen.is_wildcard and not args.join:
                scheduler = scheduler._replace(host=own_ip)
            settings = RaySettings(scheduler, own_ip, args.ray_resources or {}, args.stall_timeout)
            yield [RayLauncher(model, setup, settings, alone=len(models) == 1) for model in models]

        if not is_private:
            await stack.enter_async_context(stoppable([shape.name for shape in shapes]))
        needs_token = not (args.insecure or is_loopback(args.listen))
        await supervise(
            args, progress, with_shim=not is_private, launching=launching, needs_token=needs_token
        )


async def down(args: Namespace) -> None:
    async with _cluster(args):
        from dpmesh._supervisor.ray.switch import meshes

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
    if args.output == "json":
        tables.show_json({"stopped": stopped})
    else:
        print(one_line(f"Stopped {', '.join(stopped)}") if stopped else "No `dpctl ray up` is running.")


@asynccontextmanager
async def _cluster(args: Namespace) -> AsyncIterator[str]:
    address = args.ray_address or os.environ.get("RAY_ADDRESS") or "auto"
    if "://" in address or address == "local":
        raise UsageError(
            f"the Ray address must be auto or the head's HOST:PORT, not {address!r}; run this on a node of "
            "the cluster, or through `ray job submit`"
        )
    if not find_spec("ray"):
        raise UsageError("Ray is not installed: install dpmesh with its [ray] extra")
    from dpmesh._supervisor.ray.cluster import connected

    async with connected(address) as own_ip:
        yield own_ip
