"""The contract between the reconciler, which decides what should run, and a launcher, which runs it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from dpmesh._config.engine import EngineSpec
from dpmesh._process.log import Log
from dpmesh._process.slot import Process
from dpmesh.v1.spec_pb2 import Scaling


class Job(Protocol):
    """One unit: a replica, or ranks that start and stop together. It keeps its place across restarts."""

    @property
    def logs(self) -> Mapping[str, Log]:
        """Each process's log, by its replica id. Until it has a place, its own name may stand for them."""

    host: str  # empty while unknown
    label: str  # where it runs, for a person

    def start(self, waiting_for: Callable[[str], None]) -> AbstractAsyncContextManager[Process]:
        """Waits for a place, saying what it needs, and starts the processes. Leaving stops them."""

    async def release(self) -> None:
        """Gives up its place for good. It may never have been started."""


class Launcher(Protocol):
    """Whatever runs one model's units: on this host, or on a Ray cluster."""

    spec: EngineSpec  # as it was given, with its served name
    replicas: int  # to start with
    scaling: Scaling

    def start_afresh(self, replicas: int) -> None:
        """Before any job: starts with this many instead, and with no place that was chosen for `spec`."""

    async def revise(self, spec: EngineSpec) -> None:
        """Later jobs run this instead. Raises StartError, and changes nothing, if they could not."""

    async def spare(self) -> int:
        """How many more jobs would find a place at once. It may be given more, which then wait."""

    def job(self, name: str, index: int) -> Job:
        """`name` is new. `index` is the lowest that no other of this model's jobs has."""
