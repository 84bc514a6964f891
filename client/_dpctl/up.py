"""`dpctl up`: supervises a scheduler, a shim and the replicas, each in a process of its own."""

import asyncio
import os
import secrets
import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from dpmesh._address import Address, check_exposure, local_host_towards
from dpmesh._credentials import saved_token_path
from dpmesh._errors import MeshError, StartError, UsageError
from dpmesh._tasks import background, cancel_and_wait, first_of
from dpmesh.client._client import Client
from dpmesh.client._dpctl import access
from dpmesh.client._dpctl.progress import Progress, say
from dpmesh.replica._engine import EngineSpec, new_replica_id
from dpmesh.replica._supervisor.allotment import Allotment, Wanted, allotting, inspect
from dpmesh.replica._supervisor.child import Command
from dpmesh.replica._supervisor.log import Log
from dpmesh.replica._supervisor.report import Reporter
from dpmesh.replica._supervisor.slot import START_ATTEMPTS, Slot, State
from dpmesh.replica._supervisor.turns import SharingSlot

_DPCTL = __name__.rpartition(".")[0]
_STOP_LIMIT_S = 20.0  # after the drain


async def up(args: Namespace) -> None:
    await supervise(args, Progress(), with_shim=True)


async def supervise(args: Namespace, progress: Progress, *, with_shim: bool) -> None:
    models = args.models if args.file else [_only_model(args)]
    for model in models:
        inspect(model)  # so that a plain mistake starts nothing
    async with AsyncExitStack() as stack:
        mesh = _Mesh(args, stack, progress)
        scheduler = progress.scheduler = await (mesh.join() if args.join else mesh.start_scheduler())
        if with_shim and not args.join:
            await mesh.start_shim(scheduler)
        progress.checking([model.spec for model in models])
        allotments, unused = await stack.enter_async_context(allotting(models, mesh.log))
        progress.starting(allotments, unused, mesh.log_dir)
        try:
            await mesh.run_replicas(allotments, scheduler)
        finally:
            progress.stopping()


def _only_model(args: Namespace) -> Wanted:
    return Wanted(EngineSpec(args.engine, args.model, args.name, args.engine_flags), args.replicas, args.gpus)


class _Mesh:
    """The exit stack stops the parts in the reverse of their start: replicas, shim, scheduler."""

    def __init__(self, args: Namespace, stack: AsyncExitStack, progress: Progress) -> None:
        self._args = args
        self._stack = stack
        self._tasks: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()
        self._credentials = access.credentials(args)
        self._has_keys = bool(access.gate(args, self._credentials).keys)
        # The scheduler reads the file itself, so that a restart takes up changes, and tells the other parts.
        unfiled = access.key_lines(Namespace(api_key=args.api_key, api_key_file=None))
        self._keys = {access.KEYS_VARIABLE: "\n".join(unfiled.values())}
        for name in (access.KEYS_VARIABLE, "VLLM_API_KEY"):
            os.environ.pop(name, None)  # engines have no use for them
        self._progress = progress
        try:
            self.log_dir = Path(args.log_dir or tempfile.mkdtemp(prefix="dpmesh-"))
            self.log_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot make the log folder {error.filename}: {error.strerror}") from error

    def log(self, name: str) -> Log:
        return Log(self.log_dir / f"{name}.log")

    def _command(self, words: list[str], env: dict[str, str]) -> Command:
        words = [*words, "--insecure"] if self._args.insecure else words
        env = {**env, **self._credentials.environment()}
        return Command(_DPCTL, words, env, self._args.drain_timeout + _STOP_LIMIT_S)

    async def join(self) -> Address:
        args, credentials = self._args, self._credentials
        if self._has_keys:
            say("The API keys have no effect with --join: replicas take the scheduler's.")
        own = Address(args.advertise or local_host_towards(args.join), 0)
        check_exposure(own, has_token=bool(credentials.token), insecure=args.insecure)
        async with Client(str(args.join), token=credentials.token, tls=credentials.tls) as client:
            try:
                await client.replicas()
            except MeshError as error:
                if not error.retryable:
                    raise UsageError(f"the scheduler at {args.join} refuses this host: {error}") from None
                say(f"The replicas will join later, since {error}")
        scheduler: Address = args.join
        return scheduler

    async def start_scheduler(self) -> Address:
        args = self._args
        minted = self._has_keys and not self._credentials.token  # or the keys would guard only one door
        if minted:
            self._credentials = replace(self._credentials, token=secrets.token_urlsafe(32))
        flags = [f"--listen={args.listen}", f"--policy={args.policy}", f"--max-queue={args.max_queue}"]
        flags.append(f"--max-queue-tokens={args.max_queue_tokens}")
        flags += [f"--api-key-file={args.api_key_file}"] if args.api_key_file else []
        slot = await self._start_part("scheduler", flags, self._keys)
        scheduler = Address.parse(slot.announcement)
        _pin(slot, f"--listen={scheduler}")
        scheduler = scheduler.on_this_host()
        self._save_token(saved_token_path(str(scheduler)), self._credentials.token if minted else None)
        return scheduler

    async def start_shim(self, scheduler: Address) -> None:
        args = self._args
        flags = [
            f"--scheduler={scheduler}",
            f"--host={args.host}",
            f"--port={args.port}",
            f"--grpc-port={args.grpc_port}",
            f"--max-request-mib={args.max_request_mib}",
            f"--drain-timeout={args.drain_timeout}",
        ]
        slot = await self._start_part("shim", flags, {})
        http, grpc = map(Address.parse, slot.announcement.split())
        _pin(slot, f"--port={http.port}", f"--grpc-port={grpc.port}")
        self._progress.endpoints = (http.on_this_host(), grpc.on_this_host())
        self._progress.credentials = self._credentials

    def _save_token(self, path: Path, token: str | None) -> None:
        try:
            if os.path.exists(path):
                path.unlink()  # an earlier mesh on this port left it
            if token:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                path.touch(mode=0o600)
                path.write_text(token)
                self._stack.callback(path.unlink, missing_ok=True)
                say(f"Made a mesh token, which your own dpctl commands will find in {path}")
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}; give --token-file instead") from error

    async def _start_part(self, name: str, flags: list[str], env: dict[str, str]) -> Slot:
        """A first start gets one attempt, since a used port stays used."""

        def on_change(slot: Slot) -> None:
            if slot.restarts or slot.state is State.RESTARTING:
                self._progress.part_changed(slot)
            self._changed.set()

        slot = Slot(name, self._command([name, *flags], env), self.log(name), on_change, attempts=1)
        self._tasks.append(await self._stack.enter_async_context(background(slot.run())))
        await self._until(lambda: slot.state is not State.STARTING)
        if slot.state is State.FAILED:
            raise _failure(slot)
        return slot

    async def run_replicas(self, allotments: Sequence[Allotment], scheduler: Address) -> None:
        """Ends, with an error, when every replica has failed."""
        engine = allotments[0].spec.engine
        args, reporter = self._args, Reporter(str(scheduler), self._credentials, engine)

        def on_change(slot: Slot) -> None:
            reporter.changed.set()
            self._changed.set()
            self._progress.replica_changed(slot, slots)

        prefix, slots = new_replica_id(), list[Slot]()
        for allotment in allotments:
            for placement in allotment.placements:
                spec, name = allotment.spec, f"{prefix}-{len(slots)}"
                words = ["replica", spec.model, f"--replica-id={name}", *self._replica_flags(scheduler)]
                words += [f"--engine={spec.engine}", f"--name={spec.name}", *spec.flags, *placement.flags]
                command, log = self._command(words, dict(placement.env)), self.log(name)
                turn = partial(allotment.shares.turn_to_load, placement.gpus)
                slot = SharingSlot(turn, name, command, log, on_change, START_ATTEMPTS, args.stall_timeout)
                slots.append(slot)
                reporter.add(slot, spec.name or spec.model)
                self._progress.placed(slot, spec, placement)

        tasks = [asyncio.create_task(slot.run()) for slot in slots]
        self._tasks += tasks
        self._stack.push_async_callback(cancel_and_wait, *tasks)
        async with background(reporter.run()), background(self._progress.show_loading(slots)):
            await self._until(lambda: all(slot.state is State.FAILED for slot in slots))
        raise _failure(slots[0])

    def _replica_flags(self, scheduler: Address) -> list[str]:
        args = self._args
        flags = [
            f"--scheduler={scheduler}",
            f"--stall-timeout={args.stall_timeout}",
            f"--drain-timeout={args.drain_timeout}",
        ]
        if args.advertise:
            wildcard = "::" if ":" in args.advertise else "0.0.0.0"
            flags += [f"--listen={Address(wildcard, 0)}", f"--advertise={Address(args.advertise, 0)}"]
        elif args.listen.is_wildcard and not args.join:  # other hosts will call these replicas too
            flags += [f"--listen={args.listen._replace(port=0)}"]
        return flags

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Raises instead if a slot's own task fails, as when its log cannot be opened."""

        async def first_error() -> None:
            done, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
            try:
                done.pop().result()
            except OSError as error:
                raise StartError(f"cannot start a process: {error}") from error

        while not condition():
            self._changed.clear()
            await first_of(self._changed.wait(), first_error())


def _pin(slot: Slot, *flags: str) -> None:
    """A restart must bind the ports that the first start was given."""
    slot.command = replace(slot.command, args=[*slot.command.args, *flags])


def _failure(slot: Slot) -> StartError:
    return (UsageError if slot.exit_code == UsageError.exit_code else StartError)(
        f"{slot.name}: {slot.cause}"
    )
