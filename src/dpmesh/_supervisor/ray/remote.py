"""A unit's processes on their nodes, as the supervisor sees them. Their output comes to its own logs."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, cast

from ray.exceptions import ActorUnavailableError, OutOfMemoryError, RayError, RayTaskError

from dpmesh._errors import ERROR_PREFIX, one_line
from dpmesh._process.child import Command
from dpmesh._process.log import Log
from dpmesh._process.slot import DisplacedError
from dpmesh._supervisor.ray.runner import ProcessUpdate
from dpmesh._tasks import cancel_and_wait

_UNAVAILABLE_LIMIT_S = 60  # for a node that Ray cannot reach, and has not yet declared dead
_KILL_LIMIT_S = 40.0  # after a process's own limit, for its node to say that it is gone


@dataclass(eq=False)
class RemoteProcess:
    """One process on a Ray node, with the actor that runs it and the latest that it reported."""

    runner: Any
    host: str
    command: Command | None
    log: Log
    serves: bool  # unlike a later stage of a pipeline, which sends no signs of life
    sharing: str = ""  # as for Runner.start
    update: ProcessUpdate = field(default_factory=ProcessUpdate)


def is_loss(error: RayError) -> bool:
    """Whether an actor has gone, as with its node. The alternative is that it cannot do its work."""
    return not (isinstance(error, RayTaskError) or getattr(error, "actor_init_failed", False))


def explain(error: RayError) -> str:
    cause = str(error).strip().rpartition("\n")[2]
    advice = "" if isinstance(error, OSError) else "; each needs this version of dpmesh"
    return f"a Ray node cannot run it{advice}: {cause}"


async def _next_update(remote: RemoteProcess) -> ProcessUpdate:
    for _ in range(_UNAVAILABLE_LIMIT_S):
        with suppress(ActorUnavailableError):
            return cast(ProcessUpdate, await remote.runner.update.remote(replace(remote.update, output="")))
        await asyncio.sleep(1)
    raise RayError(f"{remote.host} does not answer")


def _record(cause: str, log: Log) -> None:
    """Writes the cause to the log, as the last line of a process that never began."""
    with suppress(OSError), log.open() as file:
        file.write(f"{ERROR_PREFIX}{one_line(cause)}\n".encode())


class FailedStart:
    """A stand-in for processes that their node could not start."""

    fell_silent = False

    def __init__(self, log: Log, cause: str) -> None:
        self.log = log
        _record(cause, log)

    async def announcement(self) -> None:
        return None

    async def wait(self, silence_limit_s: float | None = None) -> int:
        return 1


class RemoteProcesses:
    """A unit's processes on Ray, which are up when all that serve are and have exited when the first has."""

    def __init__(self, remotes: Sequence[RemoteProcess]) -> None:
        self.log, self.fell_silent = remotes[0].log, False
        self._remotes = remotes
        self._changed = asyncio.Event()
        self._outcome: int | DisplacedError | None = None

    @property
    def failed_to_start(self) -> bool:
        return isinstance(self._outcome, int) and not self._is_up()

    async def announcement(self) -> str | None:
        await self._until(self._is_up)
        heard = [remote.update.announcement for remote in self._remotes if remote.serves]
        return " ".join(heard) if all(heard) else None

    async def wait(self, silence_limit_s: float | None = None) -> int:
        """Returns the first exit code. The limit is not used, since the nodes were given it at the start."""
        await self._until(lambda: False)
        assert isinstance(self._outcome, int)
        return self._outcome

    def _is_up(self) -> bool:
        return all(remote.update.announcement for remote in self._remotes if remote.serves)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while self._outcome is None and not condition():
            self._changed.clear()
            await self._changed.wait()
        if isinstance(self._outcome, DisplacedError):
            raise self._outcome

    async def follow(self, remote: RemoteProcess, silence_limit_s: float) -> None:
        outcome: int | DisplacedError = 1
        try:
            limit_s = silence_limit_s if remote.serves else None
            await remote.runner.start.remote(remote.command, limit_s, remote.sharing)
            while remote.update.exit_code is None:
                remote.update = await _next_update(remote)
                with suppress(OSError), remote.log.open() as file:  # a full disk must not stop it
                    file.write(remote.update.output.encode())
                    remote.log.rotate_if_large()
                self._changed.set()
            outcome = remote.update.exit_code
        except RayError as error:
            if isinstance(error, OutOfMemoryError):
                outcome = DisplacedError(f"Ray ended it, since {remote.host} ran out of memory")
            elif is_loss(error):
                outcome = DisplacedError(f"Ray lost its node, {remote.host}, or its actor there")
            else:
                _record(explain(error), remote.log)
        finally:
            if self._outcome is None:
                self._outcome, self.log, self.fell_silent = outcome, remote.log, remote.update.fell_silent
            self._changed.set()


@asynccontextmanager
async def running_remotely(
    remotes: Sequence[RemoteProcess], silence_limit_s: float
) -> AsyncIterator[RemoteProcesses]:
    """Leaving stops those that serve, and then the stages that they needed in order to drain."""
    processes = RemoteProcesses(remotes)
    tasks = {remote: asyncio.create_task(processes.follow(remote, silence_limit_s)) for remote in remotes}
    try:
        yield processes
    finally:
        try:
            for serves in (True, False):
                if group := [remote for remote in remotes if remote.serves == serves]:
                    for remote in group:
                        remote.runner.stop.remote()
                    limit_s = max(remote.command.stop_limit_s if remote.command else 0 for remote in group)
                    await asyncio.wait([tasks[remote] for remote in group], timeout=limit_s + _KILL_LIMIT_S)
        finally:
            await cancel_and_wait(*tasks.values())
