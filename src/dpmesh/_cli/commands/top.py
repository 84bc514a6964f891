"""`dpctl top`: asks for the overview each second, and redraws on that, a key or a resize."""

import asyncio
import os
import re
import signal
import sys
import termios
import tty
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

from dpmesh._cli import access, tables
from dpmesh._cli.screen import Screen
from dpmesh._errors import MeshError
from dpmesh._tasks import first_of
from dpmesh.client._control import Control
from dpmesh.client._health import Sight
from dpmesh.client._overview import describe

_REFRESH_S = 1.0
_ANSWER_LIMIT_S = 2.0
_PIPE_COLUMNS = 160
_KEY = re.compile(r"\x1b[\[O][\d;]*.|.", re.S)
_LINES = {"j": 1, "\x1b[B": 1, "\x1bOB": 1, "k": -1, "\x1b[A": -1, "\x1bOA": -1}
_PAGES = {" ": 1, "\x1b[6~": 1, "b": -1, "\x1b[5~": -1}


async def top(args: Namespace) -> None:
    async with access.control(args) as control:
        sight = Sight(await control.overview())
        screen = Screen(describe(sight))
        if args.output == "json":
            return tables.show_json(screen.view)
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # it may not take UTF-8
        console = Console(width=None if sys.stdout.isatty() else _PIPE_COLUMNS)
        if args.once or not sys.stdout.isatty() or console.is_dumb_terminal:
            with console.capture() as captured:
                console.print(screen.whole(console.width))
            return print(re.sub(" +$", "", captured.get(), flags=re.M), end="")
        await _Watch(control, console, screen).run(sight)


class _Watch:
    """The live view of `dpctl top`, which runs until the user quits."""

    def __init__(self, control: Control, console: Console, screen: Screen) -> None:
        self._control = control
        self._console = console
        self._screen = screen
        self._changed = asyncio.Event()
        self._quit = False

    async def run(self, sight: Sight) -> None:
        for number in (signal.SIGWINCH, signal.SIGCONT):
            asyncio.get_running_loop().add_signal_handler(number, self._changed.set)
        with _keys(self._press):
            await first_of(self._draw(), self._ask(sight))

    async def _draw(self) -> None:
        with self._console.screen() as terminal:
            while not self._quit:
                self._changed.clear()
                terminal.update(self._screen.fitted(*self._console.size))
                await self._changed.wait()

    async def _ask(self, sight: Sight) -> None:
        """Keeps the last view while the scheduler is away, as it is during a restart."""
        while True:
            await asyncio.sleep(_REFRESH_S)
            try:
                async with asyncio.timeout(_ANSWER_LIMIT_S):
                    sight = Sight(await self._control.overview())
            except TimeoutError:
                sight = Sight(sight.overview, "the scheduler does not answer")
            except MeshError as error:
                if not error.retryable:
                    raise
                sight = Sight(sight.overview, error.message)
            self._screen.view = describe(sight)
            self._changed.set()

    def _press(self, key: str) -> None:
        screen = self._screen
        self._quit |= key in ("q", "Q")
        if key == "s":
            screen.busiest_first, screen.first_row = not screen.busiest_first, 0
        screen.first_row += _LINES.get(key, 0) + screen.shown_rows * _PAGES.get(key, 0)
        self._changed.set()


@contextmanager
def _keys(press: Callable[[str], None]) -> Iterator[None]:
    if not (sys.stdin and sys.stdin.isatty()):
        yield
        return
    loop, stdin = asyncio.get_running_loop(), sys.stdin.fileno()

    def read() -> None:
        typed = os.read(stdin, 1024).decode(errors="replace")
        for key in _KEY.findall(typed) or ["q"]:  # nothing to read means that the terminal has gone
            press(key)

    settings = termios.tcgetattr(stdin)
    tty.setcbreak(stdin)
    loop.add_reader(stdin, read)
    os.set_blocking(stdin, True)  # uvloop changes it, and standard output and the shell share it
    try:
        yield
    finally:
        loop.remove_reader(stdin)
        termios.tcsetattr(stdin, termios.TCSADRAIN, settings)
