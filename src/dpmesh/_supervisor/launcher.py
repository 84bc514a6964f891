"""The contract between the reconciler, which decides what should run, and a launcher, which runs it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol

from dpmesh._config.engine import EngineSpec
from dpmesh._errors import UsageError
from dpmesh._limits import SCALE_DOWN_AFTER_S
from dpmesh._net.address import Address
from dpmesh._process.child import Command
from dpmesh._process.log import Log
from dpmesh._process.slot import Process
from dpmesh.v1.spec_pb2 import Scaling


@dataclass(frozen=True)
class ModelConfig:
    """A model as the command line or the mesh file gives it."""

    spec: EngineSpec
    replicas: int | None = None
    gpus: str | None = None
    locate: Callable[[str], str] = str  # adds to an error's message where its cause was written
    min_replicas: int | None = None
    max_replicas: int | None = None
    scale_down_after_s: float | None = None

    @contextmanager
    def located(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(self.locate(str(error))) from None

    def counts(self, default: int) -> tuple[int, Scaling]:
        """How many replicas to start with, and the bounds. `default` is for when no count was given."""
        low, high, first = self.min_replicas, self.max_replicas, self.replicas
        if low is None and high is None:
            low = high = first = first or default
        low = 1 if low is None else low
        high = high or max(first or default, low)
        if low > high:
            raise UsageError(f"--min-replicas {low} is above --max-replicas {high}")
        if first and not low <= first <= high:
            raise UsageError(f"--replicas {first} is outside the bounds of {low} to {high}")
        after_s = self.scale_down_after_s or SCALE_DOWN_AFTER_S
        return first or max(1, low), Scaling(min_replicas=low, max_replicas=high, scale_down_after_s=after_s)


class Job(Protocol):
    """One unit: a replica, or ranks that start and stop together. It keeps its place across restarts."""

    @property
    def logs(self) -> Mapping[str, Log]:
        """By the replica id of each process. Until it has a place, its own name may stand for them."""

    host: str  # empty while unknown
    label: str  # where it runs, for a person

    def start(self, waiting_for: Callable[[str], None]) -> AbstractAsyncContextManager[Process]:
        """Waits for a place, saying what it needs, and starts the processes. Leaving stops them."""

    async def release(self) -> None:
        """Gives up its place for good. It may never have been started."""


class Launcher(Protocol):
    """Runs one model's units."""

    spec: EngineSpec  # as it was given, with its served name
    replicas: int  # to start with
    scaling: Scaling

    async def revise(self, spec: EngineSpec) -> None:
        """Later jobs run this instead. Raises StartError, and changes nothing, if they could not."""

    async def spare(self) -> int:
        """How many more jobs would find a place at once. It may be given more, which then wait."""

    def job(self, name: str, index: int) -> Job:
        """`name` is new. `index` is the lowest that no other of this model's jobs has."""


class Setup(Protocol):
    """What `dpctl up` gives a launcher."""

    scheduler: Address  # as this host reaches it

    def log(self, name: str) -> Log: ...

    def replica_command(self, spec: EngineSpec, replica_id: str, env: Mapping[str, str]) -> Command: ...


# Gives a launcher for each model. The block ends after the last job has stopped.
Launching = Callable[[Sequence[ModelConfig], Setup], AbstractAsyncContextManager[Sequence[Launcher]]]
