"""A replica's admissions and its load, which counts requests that the engine has not yet seen."""

import asyncio
from dataclasses import dataclass

from dpmesh._errors import MeshError
from dpmesh.replica._engine import Engine
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.error_pb2 import REPLICA_REFUSED
from dpmesh.v1.lease_pb2 import Demand, Lease

BACKLOG_LIMIT_REQUESTS = 64  # beyond max_num_seqs; the scheduler alone never gets near it


@dataclass(eq=False, slots=True)
class Entry:
    prompt_tokens: int
    sequences: int


class Ledger:
    def __init__(self, info: fleet.ReplicaInfo) -> None:
        self.info = info
        self.engine: Engine | None = None
        self.changed = asyncio.Event()
        self.empty = asyncio.Event()
        self.empty.set()
        self.acknowledged: list[int] = []  # leases seen since the last heartbeat
        self._draining = False
        self._stopping = False
        self._open: set[Entry] = set()
        self._unsubmitted: set[Entry] = set()
        self._served = 0

    @property
    def state(self) -> fleet.ReplicaState.ValueType:
        if self._draining or self._stopping:
            return fleet.REPLICA_STATE_DRAINING if self._open else fleet.REPLICA_STATE_DRAINED
        return fleet.REPLICA_STATE_READY if self.engine else fleet.REPLICA_STATE_LOADING

    def loaded(self, engine: Engine) -> None:
        self.engine = engine
        self.info.models[:] = engine.models
        self.info.capacity.CopyFrom(engine.capacity)
        self.changed.set()

    def drain(self, draining: bool) -> None:
        self._draining = draining
        self.changed.set()

    def stop(self) -> None:
        """A drain that cannot be undone."""
        self._stopping = True
        self.changed.set()

    def admit(self, lease: Lease, demand: Demand) -> Entry:
        """The caller must `close` the entry."""
        self.changed.set()
        if lease.id:
            self.acknowledged.append(lease.id)
            if lease.incarnation != self.info.incarnation:
                raise self._refusal("has restarted since the lease was given")
        if self.state != fleet.REPLICA_STATE_READY:
            raise self._refusal("is draining" if self.engine else "is not ready")
        entry = Entry(demand.prompt_tokens, demand.sequences if demand.HasField("sequences") else 1)
        if entry.sequences and len(self._open) >= self.info.capacity.max_num_seqs + BACKLOG_LIMIT_REQUESTS:
            raise self._refusal(f"is full, with {len(self._open)} requests")
        self._open.add(entry)
        self._unsubmitted.add(entry)
        self.empty.clear()
        return entry

    def submitted(self, entry: Entry) -> None:
        self._unsubmitted.discard(entry)
        self.changed.set()

    def close(self, entry: Entry, *, served: bool) -> None:
        self.submitted(entry)
        self._open.remove(entry)
        self._served += served
        if not self._open:
            self.empty.set()

    def load(self) -> fleet.Load:
        if self.engine is None:
            return fleet.Load()
        load = self.engine.load()
        load.queued_tokens += sum(entry.prompt_tokens for entry in self._unsubmitted)
        load.waiting += sum(entry.sequences for entry in self._unsubmitted)
        load.seq_headroom = max(0, self.info.capacity.max_num_seqs - load.running - load.waiting)
        load.served = self._served
        return load

    def _refusal(self, why: str) -> MeshError:
        return MeshError(REPLICA_REFUSED, f"replica {self.info.id} {why}")
