"""CPU time, memory, and tables of interleaved rounds."""

import ctypes
import statistics
import time
from collections.abc import Iterable, Sequence

import psutil


def cpu_s(processes: Iterable[psutil.Process]) -> float:
    """User and system time of all their threads. psutil's own figure has a grain of 10 ms."""
    total_s, clock = 0.0, ctypes.c_int()
    for process in processes:
        if ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)):
            raise ProcessLookupError(process.pid)
        total_s += time.clock_gettime(clock.value)
    return total_s


def rss_mb(processes: Iterable[psutil.Process]) -> float:
    return sum(process.memory_info().rss for process in processes) / 1e6


def tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def in_turn(names: Sequence[str], rounds: int) -> list[str]:
    """Each name once in each round, and each round begins with the next one."""
    return [names[(first + step) % len(names)] for first in range(rounds) for step in range(len(names))]


def spread(values: Sequence[float], digits: int = 1) -> str:
    low, middle, high = (
        f"{value:,.{digits}f}" for value in (min(values), statistics.median(values), max(values))
    )
    return f"{middle} ({low} to {high})"


def ratio(values: Sequence[float], base: Sequence[float], digits: int = 2) -> str:
    """Taken round by round."""
    return spread([value / other for value, other in zip(values, base, strict=True)], digits)


def table(title: str, *rows: Sequence[str]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{title}")
    for row in rows:
        print("  " + "   ".join(map(str.ljust, row, widths)).rstrip(), flush=True)
