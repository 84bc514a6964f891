"""Appends the scheduler's trace to its file, until that is as large as `dpctl simulate` reads."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from dpmesh._errors import UsageError
from dpmesh._limits import MAX_TRACE_BYTES, MAX_TRACE_REQUESTS
from dpmesh._tasks import background, wait_up_to
from dpmesh.scheduler._core import Core
from dpmesh.scheduler._monitoring.trace import TraceLines

_INTERVAL_S = 1.0
_RECORDED = re.compile(rb'{"timestamp":[\d.]+,"model":')


class _TraceFile:
    """A file of whole lines. A scheduler that restarts adds to what is there."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            if path.exists() and not path.is_file():
                raise UsageError(f"--record-trace: {path} is not a plain file")
            with path.open("ab+") as file:
                file.seek(0)
                held = file.read(MAX_TRACE_BYTES + 1)
                if held and not _RECORDED.match(held):
                    raise UsageError(f"--record-trace: {path} holds something other than a recorded trace")
                if not held.endswith(b"\n") and len(held) <= MAX_TRACE_BYTES:  # a crash cut its last line
                    file.truncate(held.rfind(b"\n") + 1)
        except OSError as error:
            raise UsageError(f"--record-trace: cannot write {path}: {error.strerror}") from None
        self._requests = held.count(b"\n")

    def append(self, lines: list[str]) -> str:
        """Says why the recording must end, if it must."""
        data = "".join(lines).encode()
        self._requests += len(lines)
        try:
            with self._path.open("ab", buffering=0) as file:
                if (size := file.tell()) + len(data) > MAX_TRACE_BYTES or self._requests > MAX_TRACE_REQUESTS:
                    return f"it is at its limit: {MAX_TRACE_BYTES >> 20} MiB, or {MAX_TRACE_REQUESTS} lines"
                if file.write(data) < len(data):
                    file.truncate(size)
                    return "the disk is full"
        except OSError as error:
            return str(error.strerror)
        return ""


@asynccontextmanager
async def recording(core: Core, path: str, warn: Callable[[str], None]) -> AsyncIterator[None]:
    """No trouble with the file stops the scheduler, once it has started."""
    file, ending = _TraceFile(Path(path)), asyncio.Event()
    trace = core.outcomes.trace = TraceLines(time.time() - time.monotonic())

    async def keep_writing() -> None:
        while not ending.is_set() or trace.lines:
            await wait_up_to(ending, _INTERVAL_S)
            lines, trace.lines = trace.lines, []
            if lines and (reason := await asyncio.to_thread(file.append, lines)):
                core.outcomes.trace = None
                return warn(f"the trace in {path} ends here, since {reason}")

    async with background(keep_writing()) as writing:
        try:
            yield
        finally:
            ending.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(writing, _INTERVAL_S)
