"""What the workers of one shim share: counts of open requests, keys' quotas, and whether it is draining.

Each worker has a sparse file of 64-bit cells that only it writes, so there is no lock for a dead worker to
hold, and emptying its file takes back all that it counted. One more file has the cells that any worker may
set. A lone shim keeps the same cells in memory.
"""

import fcntl
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

OPEN_REQUESTS, DRAINING, _SUCCESSOR = range(3)  # cells; the others are named by keys
_CELL_BYTES = 8


def cell_of(digest: bytes) -> int:
    """An API key's cell, which has its requests in a worker's file and its quota in the common one."""
    # With 40 bits, two of 1,000 keys are alike once in two million meshes.
    return _SUCCESSOR + 1 + int.from_bytes(digest[:5])


@dataclass
class Cell:
    """A copy of a common cell, which is written back when its block ends."""

    value: int


class Counters:
    """The open-request counts and common cells of a single-process shim."""

    def __init__(self) -> None:
        self.own = Counter[int]()
        self._cells = Counter[int]()

    def add(self, cell: int, amount: int) -> None:
        self.own[cell] += amount

    def total(self, cell: int) -> int:
        return self.own[cell]

    def is_draining(self) -> bool:
        return bool(self._common_value(DRAINING))

    def set_draining(self, draining: bool) -> None:
        with self.changing(DRAINING) as cell:
            cell.value = draining

    def has_successor(self) -> bool:
        """Whether another shim will accept on the same sockets when this one stops."""
        return bool(self._common_value(_SUCCESSOR))

    def expect_successor(self) -> None:
        with self.changing(_SUCCESSOR) as cell:
            cell.value = True

    def _common_value(self, cell: int) -> int:
        return self._cells[cell]

    @contextmanager
    def changing(self, cell: int) -> Iterator[Cell]:
        yield (copy := Cell(self._cells[cell]))
        self._cells[cell] = copy.value


class SharedCounters(Counters):
    """One worker's view of the counts and common cells that all of a shim's workers share.

    Add first and then read the total: of two workers that race, at least one sees the other.
    """

    def __init__(self, files: Sequence[int], index: int) -> None:
        """`files` are the descriptors from `cell_files`."""
        super().__init__()
        self._index = index
        *self._files, self._common = files

    def add(self, cell: int, amount: int) -> None:
        super().add(cell, amount)
        _write(self._files[self._index], cell, self.own[cell])

    def total(self, cell: int) -> int:
        return sum(_read(file, cell) for file in self._files)

    def _common_value(self, cell: int) -> int:
        return _read(self._common, cell)

    @contextmanager
    def changing(self, cell: int) -> Iterator[Cell]:
        fcntl.lockf(self._common, fcntl.LOCK_EX, 1, cell)  # the kernel lets go of a dead worker's
        try:
            yield (copy := Cell(_read(self._common, cell)))
            _write(self._common, cell, copy.value)
        finally:
            fcntl.lockf(self._common, fcntl.LOCK_UN, 1, cell)

    def forget(self) -> None:
        """Takes back all that this worker counted. The parent calls it when the worker has died."""
        os.ftruncate(self._files[self._index], 0)


@contextmanager
def cell_files(workers: int) -> Iterator[list[int]]:
    """Files in memory, for the workers to inherit. No cleaner of temporary folders can take them."""
    with ExitStack() as stack:
        yield [stack.enter_context(open(os.memfd_create("cells"), "rb")).fileno() for _ in range(workers + 1)]


def _read(file: int, cell: int) -> int:
    return int.from_bytes(os.pread(file, _CELL_BYTES, cell * _CELL_BYTES))


def _write(file: int, cell: int, value: int) -> None:
    os.pwrite(file, value.to_bytes(_CELL_BYTES), cell * _CELL_BYTES)
