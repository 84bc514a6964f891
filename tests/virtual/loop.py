"""An event loop whose clock jumps to the next timer, with processes that can be paused and killed."""

import asyncio
import contextvars
import random
from contextlib import contextmanager, suppress
from heapq import heappop, heappush
from itertools import count
from unittest.mock import patch

_EPOCH_S = 1_700_000_000
CURRENT = contextvars.ContextVar("process", default=None)


class Process:
    """The tasks and timers that descend from one coroutine. `host` is its name on the network."""

    def __init__(self, host, coroutine):
        self.host, self.paused, self.dead = host, False, False
        self.held = []  # what came due while it was paused
        self.context = contextvars.Context()
        self.context.run(CURRENT.set, self)
        self.task = self.spawn(coroutine)

    def spawn(self, coroutine):
        return asyncio.get_running_loop().create_task(coroutine, context=self.context.copy())

    def resume(self):
        self.paused = False
        asyncio.get_running_loop()._ready.extend(self.held)
        self.held.clear()


class _Task(asyncio.Task):
    """A set of tasks is otherwise ordered by their addresses in memory, which no seed decides."""

    def __hash__(self):
        return self.serial


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 1000.0
        self.errors = []  # that nothing caught
        self._timers, self._serials = [], count()
        self.set_exception_handler(lambda _, context: self.errors.append(context))

    def time(self):
        return self.now

    def create_task(self, coro, **options):
        task = _Task.__new__(_Task)
        task.serial = next(self._serials)
        task.__init__(coro, loop=self, **options)
        return task

    def call_soon(self, callback, *args, context=None):
        self._ready.append(handle := asyncio.Handle(callback, args, self, context))
        return handle

    def call_at(self, when, callback, *args, context=None):
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        heappush(self._timers, (when, next(self._serials), timer))
        return timer

    def _timer_handle_cancelled(self, handle):
        pass

    def _write_to_self(self):
        pass

    def _run_once(self):
        ready, timers = self._ready, self._timers
        if not ready:
            assert timers, "every task waits, and no timer is set"
            self.now = max(self.now + 1e-7, timers[0][0])  # a real clock never stands still
            while timers and timers[0][0] <= self.now:
                ready.append(heappop(timers)[2])
        for _ in range(len(ready)):
            handle = ready.popleft()
            if not handle._cancelled:
                process = handle._context.get(CURRENT)
                process.held.append(handle) if process and process.paused else handle._run()


@contextmanager
def virtual_time(seed):
    """Gives a loop whose clock is the only one, and makes every id follow from the seed."""
    loop, outer = VirtualLoop(), None
    with suppress(RuntimeError):
        outer = asyncio.get_running_loop()
    assert outer is None, "call this from a test that is not async"
    with (
        patch.multiple(
            "time",
            monotonic=loop.time,
            time=lambda: _EPOCH_S + loop.now,
            time_ns=lambda: int((_EPOCH_S + loop.now) * 1e9),
        ),
        patch("dpmesh._requests._random", random.Random(f"{seed} ids")),
    ):
        try:
            yield loop
        finally:
            loop.close()
