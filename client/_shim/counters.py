"""What the workers of one shim share: counts of open requests, and whether they are draining.

Each worker has a sparse file of 64-bit cells that only it writes, so there is no lock for a dead worker to
hold, and emptying its file takes back all that it counted. A lone shim keeps the same cells in memory.
"""

import os
from collections import Counter
from pathlib import Path

OPEN_REQUESTS, DRAINING = range(2)  # cells; the others are named by keys
_CELL_BYTES = 8


def cell_of(digest: bytes) -> int:
    """The cell that counts the requests of the API key with this digest."""
    # 40 bits keep a file within what ext4 allows, and two of 1,000 keys alike once in two million meshes.
    return DRAINING + 1 + int.from_bytes(digest[:5])


class Counters:
    """The open-request counts and drain flag of a single-process shim."""

    def __init__(self) -> None:
        self.own = Counter[int]()
        self._draining = False

    def add(self, cell: int, amount: int) -> None:
        self.own[cell] += amount

    def total(self, cell: int) -> int:
        return self.own[cell]

    def is_draining(self) -> bool:
        return self._draining

    def set_draining(self, draining: bool) -> None:
        self._draining = draining


class SharedCounters(Counters):
    """One worker's view of the counts and drain flag that all of a shim's workers share.

    Add first and then read the total: of two workers that race, at least one sees the other.
    """

    def __init__(self, folder: Path, size: int, index: int) -> None:
        super().__init__()
        self._index = index
        paths = [folder / f"{name}.cells" for name in (*range(size), "common")]
        *self._files, self._common = (os.open(path, os.O_RDWR | os.O_CREAT, 0o600) for path in paths)

    def add(self, cell: int, amount: int) -> None:
        super().add(cell, amount)
        _write(self._files[self._index], cell, self.own[cell])

    def total(self, cell: int) -> int:
        return sum(_read(file, cell) for file in self._files)

    def is_draining(self) -> bool:
        return bool(_read(self._common, DRAINING))

    def set_draining(self, draining: bool) -> None:
        _write(self._common, DRAINING, draining)

    def forget(self) -> None:
        """Takes back all that this worker counted. The parent calls it when the worker has died."""
        os.ftruncate(self._files[self._index], 0)

    def close(self) -> None:
        for file in (*self._files, self._common):
            os.close(file)


def _read(file: int, cell: int) -> int:
    return int.from_bytes(os.pread(file, _CELL_BYTES, cell * _CELL_BYTES))


def _write(file: int, cell: int, value: int) -> None:
    os.pwrite(file, value.to_bytes(_CELL_BYTES), cell * _CELL_BYTES)
