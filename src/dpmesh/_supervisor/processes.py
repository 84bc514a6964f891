"""The scheduler and the shim of `dpctl up`, each a supervised process, and its replicas' command lines."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from dpmesh._config.engine import EngineSpec
from dpmesh._config.mesh import MeshConfig
from dpmesh._config.model import ModelConfig
from dpmesh._config.setting import changed_flags, settings_flags
from dpmesh._config.shim import ShimSettings
from dpmesh._errors import MeshError, StartError, UsageError
from dpmesh._lifecycle import FAILED, RESTARTING, STARTING
from dpmesh._net.address import Address, Schedulers, check_exposure, is_loopback, local_host_towards
from dpmesh._net.certificates import reloading_pem
from dpmesh._net.credentials import saved_token_path
from dpmesh._net.keys import KEY_VARIABLES, checked_copy, reloading_keys
from dpmesh._process.child import Child, Command, running
from dpmesh._process.log import Log, log_folder
from dpmesh._process.slot import Slot
from dpmesh._supervisor.progress import Progress
from dpmesh._tasks import background, first_of
from dpmesh.client._control import Control
from dpmesh.client._shim import listeners

_DPCTL = "dpmesh._cli"
_STOP_LIMIT_S = 20.0  # after the drain


class MeshProcesses:
    """The servers that one supervisor runs, and the commands and logs of its replicas.

    The exit stack stops them in the reverse of their start: replicas, shim, scheduler.
    """

    def __init__(self, config: MeshConfig, stack: AsyncExitStack, progress: Progress) -> None:
        self._listen = config.listen or Address("127.0.0.1", 0)
        self.scheduler: Schedulers = config.join or self._listen
        self.credentials = config.credentials
        self.log_dir = log_folder(config.log_dir)
        self.changed = asyncio.Event()
        self.config, self._stack, self._progress = config, stack, progress
        self._has_keys = bool(config.api_keys or config.api_key_file)
        self._commands: dict[str, Command] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def start_servers(self) -> None:
        """Starts the scheduler and the shim, unless the replicas join a scheduler that runs elsewhere."""
        shim_tls = self.config.shim.tls(None) if self.config.shim else None
        for tls in filter(None, (self.credentials.tls, shim_tls)):  # the servers' own word goes to their logs
            await self.keep(reloading_pem(tls).follow(self._progress.say))
        if self.config.join:
            await self._join()
        else:
            await self._start_scheduler()
            if self.config.shim:
                await self._start_shim(self.config.shim)
        self._progress.scheduler, self._progress.credentials = self.scheduler, self.credentials

    def log(self, name: str) -> Log:
        return Log(self.log_dir / f"{name}.log")

    def _command(self, words: list[str], env: Mapping[str, str]) -> Command:
        words = [*words, "--insecure"] if self.config.insecure else words
        env = {**env, **self.credentials.environment()}
        return Command(_DPCTL, words, env, self.config.drain_timeout_s + _STOP_LIMIT_S)

    async def _join(self) -> None:
        if self._has_keys:
            self._progress.say("The API keys have no effect with --join: replicas take the scheduler's.")
        for part, settings in (
            ("shim", self.config.shim or ShimSettings()),
            ("scheduler", self.config.scheduler),
        ):
            for flag in changed_flags(settings):
                self._progress.say(f"{flag} has no effect with --join, which starts no {part}.")
        own = Address(self.config.advertise or local_host_towards(self.scheduler), 0)
        check_exposure(own, has_token=bool(self.credentials.token), insecure=self.config.insecure)
        async with Control(str(self.scheduler), self.credentials) as client:
            try:
                await client.replicas()
            except MeshError as error:
                if not error.retryable:
                    refusal = f"the scheduler at {self.scheduler} refuses this host: {error}"
                    raise UsageError(refusal) from None
                self._progress.say(f"The replicas will join later, since {error}")

    async def _start_scheduler(self) -> None:
        config = self.config
        open_to_nodes = config.ray_address and not (config.insecure or is_loopback(self._listen))
        # Without a token, keys would guard the shim and leave the scheduler open.
        if minted := (open_to_nodes or self._has_keys) and not self.credentials.token:
            self.credentials = replace(self.credentials, token=secrets.token_urlsafe(32))
        flags = [f"--listen={self._listen}", *settings_flags(config.scheduler)]
        env, fds = {KEY_VARIABLES[0]: "\n".join(config.api_keys)}, []
        if config.api_key_file:  # the scheduler follows the copy, and tells the others
            keys = reloading_keys(config.api_keys, config.api_key_file, self.credentials.token)
            copy = self._stack.enter_context(checked_copy(keys))
            await self.keep(copy.follow(self._progress.say))
            flags, fds = [*flags, copy.flag], [copy.fd]
        slot = await self._start_server("scheduler", flags, env, fds)
        scheduler = Address.parse(slot.announcement)
        self._pin(slot, f"--listen={scheduler}")
        self.scheduler = scheduler.on_this_host()
        self._save_token(saved_token_path(str(self.scheduler)), self.credentials.token if minted else None)

    async def _start_shim(self, settings: ShimSettings) -> None:
        flags = [f"--scheduler={self.scheduler}", *settings_flags(settings)]
        workers = self.config.shim_workers or 1
        flags += [f"--workers={workers}", f"--drain-timeout={self.config.drain_timeout_s}"]
        address = Address(settings.host.strip("[]"), settings.port)
        check_exposure(address, has_token=bool(self.credentials.token), insecure=self.config.insecure)
        # Held here, so that callers wait in their queues while the shim restarts.
        http = self._stack.enter_context(listeners.bound(settings, workers))
        slot = await self._start_server(
            "shim", flags, listeners.environment(http), [each.fileno() for each in http]
        )
        grpc = Address.parse(slot.announcement)
        self._pin(slot, f"--grpc-port={grpc.port}")
        self._progress.shim = settings
        self._progress.endpoints = (listeners.address_of(http[0]).on_this_host(), grpc.on_this_host())

    def _save_token(self, path: Path, token: str | None) -> None:
        try:
            if os.path.exists(path):
                path.unlink()  # an earlier mesh on this port left it
            if token:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                path.touch(mode=0o600)
                path.write_text(token)
                self._stack.callback(path.unlink, missing_ok=True)
                self._progress.say(f"Made a mesh token, which your own dpctl commands will find in {path}")
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}; give --token-file instead") from error

    async def _start_server(
        self, name: str, flags: list[str], env: dict[str, str], fds: Sequence[int]
    ) -> Slot:
        """A first start gets one attempt, since a used port stays used."""

        def on_change(slot: Slot) -> None:
            if slot.restarts or slot.state == RESTARTING:
                self._progress.process_changed(slot)
            self.changed.set()

        self._commands[name], log = replace(self._command([name, *flags], env), fds=fds), self.log(name)

        @asynccontextmanager
        async def start(_: object) -> AsyncIterator[Child]:
            async with running(self._commands[name], log) as child:
                child.on_notice = lambda line: self._progress.say(f"Warning: {line}")
                yield child

        slot = Slot(name, start, log, on_change, attempts=1)
        await self.keep(slot.run())
        await self.until(lambda: slot.state != STARTING)
        if slot.state == FAILED:
            raise failure(slot)
        return slot

    def _pin(self, slot: Slot, *flags: str) -> None:
        """A restart must bind the ports that the first start was given."""
        command = self._commands[slot.name]
        self._commands[slot.name] = replace(command, args=[*command.args, *flags])

    def replica_command(
        self, spec: EngineSpec, replica_id: str, env: Mapping[str, str], model: ModelConfig
    ) -> Command:
        config = self.config
        flags = [
            f"--replica-id={replica_id}",
            f"--scheduler={self.scheduler}",
            f"--stall-timeout={config.stall_timeout_s}",
            f"--drain-timeout={config.drain_timeout_s}",
        ]
        if model.sleep_after_s:
            flags.append(f"--sleep-after={model.sleep_after_s}")
        if spec.kv_share_gib or model.role:
            flags.append(f"--kv-share={spec.kv_share_gib}")
        if model.role:
            flags.append(f"--role={model.role}")
        if config.advertise:
            wildcard = "::" if ":" in config.advertise else "0.0.0.0"
            flags += [f"--listen={Address(wildcard, 0)}", f"--advertise={Address(config.advertise, 0)}"]
        elif self._listen.is_wildcard and not config.join:  # other hosts will call these replicas too
            flags += [f"--listen={self._listen._replace(port=0)}"]
        flags += [f"--engine={spec.engine}", f"--name={spec.name}", *spec.flags]
        return self._command(["replica", spec.model, *flags], env)

    async def keep(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Runs it until the exit stack unwinds. Its failure is raised by `until`."""
        self._tasks.append(await self._stack.enter_async_context(background(coroutine)))

    async def until(self, condition: Callable[[], bool]) -> None:
        """Raises instead if a slot's own task fails, as when its process cannot be started."""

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
    kind = UsageError if slot.exit_code == UsageError.exit_code else StartError
    return kind(f"{slot.name}: {slot.cause}")
