"""Shows progress, rate and time left: as a bar on a terminal or in a notebook, and as lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task
from rich.text import Text

_LINE_INTERVAL_S = 10.0


class _Figures(ProgressColumn):
    """The text beside the bar: the count, the rates and the time left."""

    def __init__(self, noun: str, done: int) -> None:
        super().__init__()
        self.tokens = 0
        self._noun = noun
        self._done_before = done

    def render(self, task: Task) -> Text:
        text = f"{task.completed:,.0f}/{task.total:,.0f} {self._noun}"
        elapsed_s = task.finished_time or task.elapsed
        if elapsed_s and (rate := (task.completed - self._done_before) / elapsed_s):
            text += f", {rate:,.1f}/s" + (f", {self.tokens / elapsed_s:,.0f} tokens/s" if self.tokens else "")
            text += f", {timedelta(seconds=round((task.remaining or 0) / rate))} left"
        return Text(text)


@contextmanager
def progress(noun: str, total: int, done: int = 0, *, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function to call for each request that ends, with the tokens that it generated."""
    in_notebook = "ipykernel" in sys.modules  # it draws a terminal's codes, and needs no widgets for them
    console = Console(stderr=True, force_jupyter=False, force_terminal=in_notebook or None)
    figures = _Figures(noun, done)
    bar = Progress(BarColumn(20), figures, console=console, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task("", total=total, completed=done)
    next_line_at = time.monotonic() + _LINE_INTERVAL_S

    def advance(tokens: int) -> None:
        nonlocal next_line_at
        figures.tokens += tokens
        bar.advance(task)
        if show and not console.is_interactive and time.monotonic() > next_line_at:
            next_line_at = time.monotonic() + _LINE_INTERVAL_S
            with suppress(OSError):
                print(figures.render(bar.tasks[0]), file=sys.stderr, flush=True)

    if show and console.is_interactive:
        with bar:
            yield advance
    else:
        yield advance
