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
from dpmesh._supervisor.ray.runner import News
from dpmesh._tasks import cancel_and_wait

_UNAVAILABLE_LIMIT_S = 60  # for a node that Ray cannot reach, and has not yet declared dead
_KILL_LIMIT_S = 40.0  # after a process's own limit, for its node to say that it is gone


@dataclass(eq=False)
class Member:
    runner: Any
    host: str
    command: Command | None
    log: Log
    serves: bool  # unlike a later stage of a pipeline, which has no lifeline
    sharing: str = ""  # as for Runner.start
    news: News = field(default_factory=News)


def is_loss(error: RayError) -> bool:
    """Whether an actor has gone, as with its node. The alternative is that it cannot do its work."""
    return not (isinstance(error, RayTaskError) or getattr(error, "actor_init_failed", False))


def explain(error: RayError) -> str:
    cause = str(error).strip().rpartition("\n")[2]
    advice = "" if isinstance(error, OSError) else "; each needs this version of dpmesh"
    return f"a Ray node cannot run it{advice}: {cause}"


async def _next_news(member: Member) -> News:
    for _ in range(_UNAVAILABLE_LIMIT_S):
        with suppress(ActorUnavailableError):
            return cast(News, await member.runner.news.remote(replace(member.news, output="")))
        await asyncio.sleep(1)
    raise RayError(f"{member.host} does not answer")


def _record(cause: str, log: Log) -> None:
    """As the last word of a process that never began."""
    with log.path.open("a") as file:
        print(f"{ERROR_PREFIX}{one_line(cause)}", file=file)


class Stillborn:
    """Stands for processes that their node could not start."""

    fell_silent = False

    def __init__(self, log: Log, cause: str) -> None:
        self.log = log
        _record(cause, log)

    async def announcement(self) -> None:
        return None

    async def wait(self, silence_limit_s: float | None = None) -> int:
        return 1


class Processes:
    """They are up when all that serve are, and have exited when the first has."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.log, self.fell_silent = members[0].log, False
        self._members = members
        self._changed = asyncio.Event()
        self._outcome: int | DisplacedError | None = None

    @property
    def failed_to_start(self) -> bool:
        return isinstance(self._outcome, int) and not self._is_up()

    async def announcement(self) -> str | None:
        await self._until(self._is_up)
        heard = [member.news.announcement for member in self._members if member.serves]
        return " ".join(heard) if all(heard) else None

    async def wait(self, silence_limit_s: float | None = None) -> int:
        """The nodes were given the limit at the start."""
        await self._until(lambda: False)
        assert isinstance(self._outcome, int)
        return self._outcome

    def _is_up(self) -> bool:
        return all(member.news.announcement for member in self._members if member.serves)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while self._outcome is None and not condition():
            self._changed.clear()
            await self._changed.wait()
        if isinstance(self._outcome, DisplacedError):
            raise self._outcome

    async def follow(self, member: Member, silence_limit_s: float) -> None:
        outcome: int | DisplacedError = 1
        try:
            limit_s = silence_limit_s if member.serves else None
            await member.runner.start.remote(member.command, limit_s, member.sharing)
            while member.news.exit_code is None:
                member.news = await _next_news(member)
                with suppress(OSError), member.log.path.open("a") as file:  # a full disk must not stop it
                    file.write(member.news.output)
                    member.log.rotate_if_large()
                self._changed.set()
            outcome = member.news.exit_code
        except RayError as error:
            if isinstance(error, OutOfMemoryError):
                outcome = DisplacedError(f"Ray ended it, since {member.host} ran out of memory")
            elif is_loss(error):
                outcome = DisplacedError(f"Ray lost its node, {member.host}, or its actor there")
            else:
                _record(explain(error), member.log)
        finally:
            if self._outcome is None:
                self._outcome, self.log, self.fell_silent = outcome, member.log, member.news.fell_silent
            self._changed.set()


@asynccontextmanager
async def running_remotely(members: Sequence[Member], silence_limit_s: float) -> AsyncIterator[Processes]:
    """Leaving stops those that serve, and then the stages that they needed in order to drain."""
    processes = Processes(members)
    tasks = {member: asyncio.create_task(processes.follow(member, silence_limit_s)) for member in members}
    try:
        yield processes
    finally:
        try:
            for serves in (True, False):
                if group := [member for member in members if member.serves == serves]:
                    for member in group:
                        member.runner.stop.remote()
                    limit_s = max(member.command.stop_limit_s if member.command else 0 for member in group)
                    await asyncio.wait([tasks[member] for member in group], timeout=limit_s + _KILL_LIMIT_S)
        finally:
            await cancel_and_wait(*tasks.values())
