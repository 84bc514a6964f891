"""The scheduler and the shim of `dpctl up`, each a supervised process, and its replicas' command lines."""

import asyncio
import os
import secrets
import tempfile
from argparse import Namespace
from collections.abc import Callable, Coroutine, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from dpmesh._cli import access
from dpmesh._cli.progress import Progress, say
from dpmesh._config.engine import EngineSpec
from dpmesh._errors import MeshError, StartError, UsageError
from dpmesh._lifecycle import FAILED, RESTARTING, STARTING
from dpmesh._net.address import Address, check_exposure, local_host_towards
from dpmesh._net.credentials import saved_token_path
from dpmesh._process.child import Command, running
from dpmesh._process.log import Log
from dpmesh._process.slot import Slot
from dpmesh._tasks import background, first_of
from dpmesh.client._control import Control

_DPCTL = __name__.rpartition(".")[0]
_STOP_LIMIT_S = 20.0  # after the drain


class Parts:
    """The exit stack stops the parts in the reverse of their start: replicas, shim, scheduler."""

    def __init__(self, args: Namespace, stack: AsyncExitStack, progress: Progress) -> None:
        self.scheduler: Address = args.join or args.listen
        self._args = args
        self._commands: dict[str, Command] = {}
        self._stack = stack
        self._tasks: list[asyncio.Task[None]] = []
        self.changed = asyncio.Event()
        self.credentials = access.credentials(args)
        self._has_keys = bool(access.gate(args, self.credentials).keys)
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
        env = {**env, **self.credentials.environment()}
        return Command(_DPCTL, words, env, self._args.drain_timeout + _STOP_LIMIT_S)

    async def join(self) -> None:
        args, credentials = self._args, self.credentials
        if self._has_keys:
            say("The API keys have no effect with --join: replicas take the scheduler's.")
        own = Address(args.advertise or local_host_towards(args.join), 0)
        check_exposure(own, has_token=bool(credentials.token), insecure=args.insecure)
        async with Control(str(args.join), credentials) as client:
            try:
                await client.replicas()
            except MeshError as error:
                if not error.retryable:
                    raise UsageError(f"the scheduler at {args.join} refuses this host: {error}") from None
                say(f"The replicas will join later, since {error}")

    async def start_scheduler(self, *, needs_token: bool) -> None:
        args = self._args
        minted = (
            needs_token or self._has_keys
        ) and not self.credentials.token  # or keys would guard one door
        if minted:
            self.credentials = replace(self.credentials, token=secrets.token_urlsafe(32))
        flags = [f"--listen={args.listen}", f"--policy={args.policy}", f"--max-queue={args.max_queue}"]
        flags.append(f"--max-queue-tokens={args.max_queue_tokens}")
        flags += [f"--api-key-file={args.api_key_file}"] if args.api_key_file else []
        slot = await self._start_part("scheduler", flags, self._keys)
        scheduler = Address.parse(slot.announcement)
        self._pin(slot, f"--listen={scheduler}")
        self.scheduler = scheduler.on_this_host()
        self._save_token(saved_token_path(str(self.scheduler)), self.credentials.token if minted else None)

    async def start_shim(self) -> None:
        args = self._args
        flags = [
            f"--scheduler={self.scheduler}",
            f"--host={args.host}",
            f"--port={args.port}",
            f"--grpc-port={args.grpc_port}",
            f"--max-request-mib={args.max_request_mib}",
            f"--workers={args.shim_workers}",
            f"--drain-timeout={args.drain_timeout}",
        ]
        slot = await self._start_part("shim", flags, {})
        http, grpc = map(Address.parse, slot.announcement.split())
        self._pin(slot, f"--port={http.port}", f"--grpc-port={grpc.port}")
        self._progress.endpoints = (http.on_this_host(), grpc.on_this_host())
        self._progress.credentials = self.credentials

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
            if slot.restarts or slot.state == RESTARTING:
                self._progress.part_changed(slot)
            self.changed.set()

        self._commands[name], log = self._command([name, *flags], env), self.log(name)
        slot = Slot(name, lambda _: running(self._commands[name], log), log, on_change, attempts=1)
        await self.keep(slot.run())
        await self.until(lambda: slot.state != STARTING)
        if slot.state == FAILED:
            raise failure(slot)
        return slot

    def _pin(self, slot: Slot, *flags: str) -> None:
        """A restart must bind the ports that the first start was given."""
        command = self._commands[slot.name]
        self._commands[slot.name] = replace(command, args=[*command.args, *flags])

    def replica_command(self, spec: EngineSpec, replica_id: str, env: Mapping[str, str]) -> Command:
        args = self._args
        flags = [
            f"--replica-id={replica_id}",
            f"--scheduler={self.scheduler}",
            f"--stall-timeout={args.stall_timeout}",
            f"--drain-timeout={args.drain_timeout}",
        ]
        if args.advertise:
            wildcard = "::" if ":" in args.advertise else "0.0.0.0"
            flags += [f"--listen={Address(wildcard, 0)}", f"--advertise={Address(args.advertise, 0)}"]
        elif args.listen.is_wildcard and not args.join:  # other hosts will call these replicas too
            flags += [f"--listen={args.listen._replace(port=0)}"]
        flags += [f"--engine={spec.engine}", f"--name={spec.name}", *spec.flags]
        return self._command(["replica", spec.model, *flags], dict(env))

    async def keep(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Runs it until the exit stack unwinds. Its failure is raised by `until`."""
        self._tasks.append(await self._stack.enter_async_context(background(coroutine)))

    async def until(self, condition: Callable[[], bool]) -> None:
        """Raises instead if a slot's own task fails, as when its log cannot be opened."""

        async def first_error() -> None:
            done, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
            try:
                done.pop().result()
            except OSError as error:
                raise StartError(f"cannot start a process: {error}") from error

        while not condition():
            self.changed.clear()
            await first_of(self.changed.wait(), first_error())


def failure(slot: Slot) -> StartError:
    return (UsageError if slot.exit_code == UsageError.exit_code else StartError)(
        f"{slot.name}: {slot.cause}"
    )
