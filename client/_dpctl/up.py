"""`dpctl up`: supervises a scheduler, a shim and the replicas, each in a process of its own."""

import asyncio
import tempfile
from argparse import Namespace
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from dpmesh._address import Address, check_exposure, local_host_towards
from dpmesh._errors import StartError, UsageError
from dpmesh._tasks import background, cancel_and_wait, first_of
from dpmesh.client._client import Client
from dpmesh.client._dpctl.arguments.servers import DRAIN_LIMIT_S
from dpmesh.client._dpctl.progress import Progress, say
from dpmesh.replica._engine import EngineSpec, engine_module, new_replica_id
from dpmesh.replica._supervisor.child import Command
from dpmesh.replica._supervisor.footprint import find_footprint
from dpmesh.replica._supervisor.log import Log
from dpmesh.replica._supervisor.placement import Machine, Placement, place
from dpmesh.replica._supervisor.report import Reporter
from dpmesh.replica._supervisor.slot import START_ATTEMPTS, Slot, State

_DPCTL = __name__.rpartition(".")[0]
_ENGINE_STOP_LIMIT_S = 20.0


async def up(args: Namespace) -> None:
    spec = EngineSpec(args.engine, args.model, args.name, args.engine_flags)
    engine_module(spec.engine)
    machine = Machine.inspect(args.gpus)
    if args.join:
        check_exposure(Address(local_host_towards(args.join), 0), insecure=args.insecure)
        async with Client(str(args.join)) as client:
            await client.status()
    async with AsyncExitStack() as stack:
        mesh = _Mesh(args, stack)
        scheduler = args.join or await mesh.start_control()
        if spec.engine == "vllm":
            say("Checking the flags with vLLM")
        footprint = await find_footprint(spec, mesh.log("flags"))
        placements, unused = place(footprint, args.replicas, machine)
        mesh.progress.starting(spec, footprint.model_name, len(placements), unused, mesh.log_dir)
        try:
            await mesh.run_replicas(replace(spec, name=footprint.model_name), placements, scheduler)
        finally:
            mesh.progress.stopping()


class _Mesh:
    """The exit stack stops the parts in the reverse of their start: replicas, shim, scheduler."""

    def __init__(self, args: Namespace, stack: AsyncExitStack) -> None:
        self._args = args
        self._stack = stack
        self._control: list[asyncio.Task[None]] = []
        self._control_slots: list[Slot] = []
        self.progress = Progress()
        try:
            self.log_dir = Path(args.log_dir or tempfile.mkdtemp(prefix="dpmesh-"))
            self.log_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot make the log folder {error.filename}: {error.strerror}") from error

    def log(self, name: str) -> Log:
        return Log(self.log_dir / f"{name}.log")

    def _dpctl(self, *words: str) -> list[str]:
        return [*words, "--insecure"] if self._args.insecure else list(words)

    async def start_control(self) -> Address:
        args = self._args
        flags = [f"--listen={args.listen}", f"--policy={args.policy}", f"--max-queue={args.max_queue}"]
        slot = await self._start_part("scheduler", flags)
        scheduler = Address.parse(slot.announcement)
        _pin(slot, f"--listen={scheduler}")
        scheduler = scheduler.on_this_host()

        flags = [
            f"--scheduler={scheduler}",
            f"--host={args.host}",
            f"--port={args.port}",
            f"--grpc-port={args.grpc_port}",
        ]
        slot = await self._start_part("shim", flags)
        http, grpc = map(Address.parse, slot.announcement.split())
        _pin(slot, f"--port={http.port}", f"--grpc-port={grpc.port}")
        self.progress.endpoints = (scheduler, http.on_this_host(), grpc.on_this_host())
        return scheduler

    async def _start_part(self, name: str, flags: list[str]) -> Slot:
        """A first start gets one attempt, since a used port stays used."""
        settled = asyncio.Event()

        def on_change(slot: Slot) -> None:
            if settled.is_set():
                self.progress.part_changed(slot)
            settled.set()

        slot = Slot(name, Command(_DPCTL, self._dpctl(name, *flags)), self.log(name), on_change, attempts=1)
        self._control.append(await self._stack.enter_async_context(background(slot.run())))
        self._control_slots.append(slot)
        await first_of(settled.wait(), _first_end(self._control))
        _raise_if_failed([slot])
        slot.attempts = START_ATTEMPTS
        return slot

    async def run_replicas(self, spec: EngineSpec, placements: list[Placement], scheduler: Address) -> None:
        """Ends, with an error, when every replica has failed or another part has."""
        reporter = Reporter(str(scheduler), spec.name or spec.model, spec.engine)

        def on_change(slot: Slot) -> None:
            reporter.changed.set()
            self.progress.replica_changed(slot, slots)

        prefix, slots = new_replica_id(), list[Slot]()
        for index, placement in enumerate(placements):
            name = f"{prefix}-{index}"
            words = self._dpctl("replica", spec.model, f"--replica-id={name}", f"--scheduler={scheduler}")
            words += [f"--engine={spec.engine}", f"--name={spec.name}", *spec.flags, *placement.flags]
            command = Command(_DPCTL, words, placement.env, DRAIN_LIMIT_S + _ENGINE_STOP_LIMIT_S)
            slots.append(Slot(name, command, self.log(name), on_change, START_ATTEMPTS))
            say(f"{name}: starting" + (f" on {placement.label}" if placement.label else ""))

        tasks = [asyncio.create_task(slot.run()) for slot in slots]
        self._stack.push_async_callback(cancel_and_wait, *tasks)
        async with background(reporter.run(slots)), background(self.progress.show_loading(slots)):
            await first_of(_all_end(tasks), _first_end(self._control))
        _raise_if_failed([*self._control_slots, *slots])


def _pin(slot: Slot, *flags: str) -> None:
    """A restart must bind the ports that the first start was given."""
    slot.command = replace(slot.command, args=[*slot.command.args, *flags])


async def _first_end(tasks: list[asyncio.Task[None]]) -> None:
    await (asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED) if tasks else asyncio.Future())
    for task in tasks:
        if task.done():
            task.result()


async def _all_end(tasks: list[asyncio.Task[None]]) -> None:
    await asyncio.wait(tasks)
    for task in tasks:
        task.result()


def _raise_if_failed(slots: list[Slot]) -> None:
    for slot in slots:
        if slot.state is State.FAILED:
            raise (UsageError if slot.exit_code == UsageError.exit_code else StartError)(
                f"{slot.name}: {slot.cause}"
            )
