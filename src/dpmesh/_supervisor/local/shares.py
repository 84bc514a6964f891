"""How all of one user's supervisors share GPUs: who holds how much of each, and whose turn it is to load.

Both are files that their holders keep locked, so a holder that is killed gives them up.
"""

import fcntl
import json
import os
import secrets
import stat
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from dpmesh._errors import UsageError
from dpmesh._process.locks import lock, try_lock

_SLEEPS = ".sleeps"  # in the name of a claim's file
_SLEEPING_SHARE = 1e-12  # it takes no room, but makes a GPU with fewer sleepers the roomier


class Claim(NamedTuple):
    """The part of one GPU's memory that a model's replica holds."""

    gpu: str
    share: float  # of its memory
    model: str


class GpuShares:
    """The folder of lock files in which this user's supervisors record their use of the GPUs."""

    def __init__(self, engine: str, uuids: Mapping[str, str], sleeper: str | None = None) -> None:
        """`uuids` gives the other name of each GPU that has an index. Engines keep separate books.

        `sleeper` names this model if it sleeps when idle, and so takes turns with the others that do.
        """
        self._uuids, self._sleeper = uuids, sleeper
        self._folder = Path(tempfile.gettempdir(), f"dpmesh.gpus.{engine}.{os.getuid()}")
        self._folder.mkdir(mode=0o700, exist_ok=True)
        status = self._folder.lstat()
        if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
            raise UsageError(f"{self._folder} is not your own folder; set TMPDIR to one that is")

    @asynccontextmanager
    async def deciding(self) -> AsyncIterator[None]:
        """A block within which no other supervisor adds a claim."""
        async with self._locked("claims"):
            yield

    def claims(self, gpus: Iterable[str]) -> list[Claim]:
        """The live claims on these GPUs, under the names given here."""
        names = {self._uuid(gpu): gpu for gpu in gpus}
        found = []
        for path in self._folder.glob("*.claim"):
            with suppress(FileNotFoundError), path.open() as file:
                if try_lock(file):
                    path.unlink()
                else:
                    held = [Claim(*fields) for fields in json.load(file)]
                    if self._sleeper and _SLEEPS in path.suffixes and held and held[0].model != self._sleeper:
                        held = [claim._replace(share=_SLEEPING_SHARE) for claim in held]
                    found += [claim._replace(gpu=names[claim.gpu]) for claim in held if claim.gpu in names]
        return found

    @contextmanager
    def holding(self, claims: Iterable[Claim]) -> Iterator[None]:
        path = self._folder / f"{secrets.token_hex(8)}{_SLEEPS * bool(self._sleeper)}.claim"
        with path.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            json.dump([claim._replace(gpu=self._uuid(claim.gpu)) for claim in claims], file)
            file.flush()
            try:
                yield
            finally:
                path.unlink(missing_ok=True)

    @asynccontextmanager
    async def turn_to_load(self, gpus: Iterable[str]) -> AsyncIterator[None]:
        """Lets one engine load on a GPU at a time, since vLLM sizes its cache by the memory that is free."""
        async with AsyncExitStack() as stack:
            # All take the locks in one order, or two could wait for each other.
            for uuid in sorted(set(map(self._uuid, gpus))):
                await stack.enter_async_context(self._locked(f"load-{_file_name(uuid)}"))
            yield

    def turn_locks(self, gpus: Iterable[str]) -> str:
        """The files on which a sleeper's replica takes its turn, as `GpuTurn` wants them."""
        uuids = set(map(self._uuid, gpus)) if self._sleeper else ()
        return os.pathsep.join(str(self._folder / f"awake-{_file_name(uuid)}") for uuid in uuids)

    def _uuid(self, gpu: str) -> str:
        return self._uuids.get(gpu, gpu)

    @asynccontextmanager
    async def _locked(self, name: str) -> AsyncIterator[None]:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # a cleaner may have taken it
        with (self._folder / f"{name}.lock").open("a") as file:
            await lock(file)
            yield


def _file_name(uuid: str) -> str:
    return quote(uuid, safe="")[:200]
