"""Sends operators' orders to pause a model or change its weights out to its replicas, and waits for them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from copy import copy
from functools import partial

from dpmesh._errors import MeshError, invalid
from dpmesh._net.transport import Context
from dpmesh._requests import new_id
from dpmesh._tasks import cancel_and_wait
from dpmesh.scheduler._fleet.datastore import Datastore
from dpmesh.scheduler._rpc.followers import SAVE_LIMIT_S, Follower, Followers
from dpmesh.scheduler._scaling import pausing
from dpmesh.scheduler._scaling.store import SpecStore
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1 import weights_pb2 as pb
from dpmesh.v1.spec_pb2 import ModelSpec

_LOST = "it was lost meanwhile, and will catch up before it serves again"


def take_weights(datastore: Datastore, store: SpecStore, spec: pb.WeightsSpec) -> bool:
    """Stores the spec if it is newer than the one held, and returns whether it was."""
    if is_news := store.offer(spec):
        datastore.weight_versions[spec.model] = store.get(pb.WeightsSpec, spec.model).version
    return is_news


class WeightsService:
    """The `dpmesh.v1.Weights` service. One replica looks at new weights before any is told to load them."""

    def __init__(self, datastore: Datastore, store: SpecStore, followers: Followers) -> None:
        self._datastore, self._store, self._followers = datastore, store, followers
        self._updating = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._updates: set[asyncio.Task[pb.WeightsStatus]] = set()

    async def GetWeights(self, request: pb.GetWeightsRequest, context: Context) -> pb.WeightsStatus:
        model = await self._followers.model_named(request.model)
        return self._status(self._store.get(pb.WeightsSpec, model), self._replicas(model))

    async def Pause(self, request: pb.PauseRequest, context: Context) -> pb.WeightsStatus:
        return await self._change(await self._able(request.model), partial(pausing.pause, mode=request.mode))

    async def Sleep(self, request: pb.SleepRequest, context: Context) -> pb.WeightsStatus:
        model = await self._able(request.model)
        if not all(each.report.progress.can_sleep for each in self._replicas(model)):
            raise invalid(f"the replicas of {model!r} cannot sleep: start them with --enable-sleep-mode")
        return await self._change(model, partial(pausing.sleep, request=request))

    async def Resume(self, request: pb.ResumeRequest, context: Context) -> pb.WeightsStatus:
        model = await self._followers.model_named(request.model)
        return await self._change(model, partial(pausing.resume, request=request))

    async def UpdateWeights(self, request: pb.UpdateWeightsRequest, context: Context) -> pb.WeightsStatus:
        model = await self._able(request.model)
        self._updates.add(task := asyncio.create_task(self._update(model, request)))
        task.add_done_callback(self._ended)
        return await asyncio.shield(task)  # a caller that leaves must not leave bad weights in force

    async def aclose(self) -> None:
        await cancel_and_wait(*self._updates)

    def begin_rollout(self, model: str, revision: int) -> None:
        """For a rollout that brings other weights."""
        if self._store.get(pb.WeightsSpec, model).version:
            self._order(model, partial(pausing.shelve, revision=revision))

    def look_at_rollout(self, model: str) -> None:
        spec, shelved_for = (
            self._store.get(ModelSpec, model),
            self._store.get(pb.WeightsSpec, model).shelved_for,
        )
        if shelved_for and spec.version > shelved_for and not spec.HasField("previous"):
            self._order(model, partial(pausing.unshelve, revision=spec.revision.id))

    def _ended(self, task: asyncio.Task[pb.WeightsStatus]) -> None:
        self._updates.remove(task)
        if not task.cancelled():
            task.exception()  # which is only for its caller, if that is still there

    async def _update(self, model: str, request: pb.UpdateWeightsRequest) -> pb.WeightsStatus:
        async with self._updating[model]:
            if self._store.get(ModelSpec, model).HasField("previous"):
                raise invalid(f"a rollout of {model!r} is under way; wait for it, or end it with --abort")
            pausing.check_update(earlier := self._store.get(pb.WeightsSpec, model), request)
            if earlier.version and not self._replicas(model):
                identity = 0  # perhaps the last update keeps them from starting, and this one mends that
            else:
                identity = await self._try(model, request.source) if request.source else new_id()
            status = await self._change(model, partial(pausing.update, request=request, identity=identity))
            if request.source and status.errors and not (status.done or earlier.receiving):
                status.spec.CopyFrom(self._order(model, partial(pausing.restore, earlier=earlier)))
            return status

    def _replicas(self, model: str) -> list[Follower]:
        return [each for each in self._followers.of(model) if each.report.replica_id]

    async def _able(self, name: str) -> str:
        model = await self._followers.model_named(name)
        for report in (each.report for each in self._replicas(model)):
            if not report.progress.can_pause:
                raise invalid(
                    f"replica {report.replica_id} is attached or of an older release, and cannot pause"
                )
        return model

    async def _try(self, model: str, source: str) -> int:
        """Returns `WeightsSpec.identity`."""
        if not (replicas := self._replicas(model)):
            problem = f"model {model!r} has no loaded replica to check the weights on"
            raise MeshError(reasons.NO_REPLICA, f"{problem}; see `dpctl replicas list`")
        while replicas:
            follower = replicas.pop(0)
            trial = follower.weights_trial = pb.WeightsTrial(id=new_id(), source=source)
            follower.wake.set()
            await self._followers.until(partial(self._has_tried, follower, trial.id))
            if (outcome := follower.report.progress.trial).id == trial.id:
                if outcome.error:
                    raise invalid(f"replica {follower.report.replica_id} cannot use them: {outcome.error}")
                return outcome.identity
        raise MeshError(
            reasons.REPLICA_LOST, f"every replica of {model!r} was lost while it checked the weights"
        )

    def _has_tried(self, follower: Follower, trial_id: int) -> bool:
        return follower.report.progress.trial.id == trial_id or follower not in self._followers.all

    def _order(self, model: str, change: Callable[[pb.WeightsSpec], None]) -> pb.WeightsSpec:
        change(spec := self._store.draft(pb.WeightsSpec, model, time.time_ns()))
        take_weights(self._datastore, self._store, spec)
        self._followers.wake(model)
        return copy(spec)

    async def _change(self, model: str, change: Callable[[pb.WeightsSpec], None]) -> pb.WeightsStatus:
        followers, replicas, spec = self._followers, self._replicas(model), self._order(model, change)
        savers = [each for each in followers.of(model) if each.report.saved]

        def is_over(follower: Follower) -> bool:
            return follower.report.progress.serial >= spec.serial or follower not in followers.all

        await followers.until(lambda: all(map(is_over, replicas)))
        await followers.until(
            lambda: all(s.report.weights.serial >= spec.serial for s in savers), SAVE_LIMIT_S
        )
        return self._status(spec, replicas)

    def _status(self, spec: pb.WeightsSpec, replicas: list[Follower]) -> pb.WeightsStatus:
        status, reports = pb.WeightsStatus(spec=spec), {each.report.replica_id: each for each in replicas}
        known = self._datastore.endpoints_of(spec.model).keys() | self._datastore.supervised.get(
            spec.model, {}
        )
        for replica_id in sorted(known | reports.keys()):
            follower = reports.get(replica_id)
            progress = follower.report.progress if follower else None
            if progress and progress.serial >= spec.serial and progress.error:
                status.errors[replica_id] = progress.error
            elif progress and progress.serial >= spec.serial:
                status.done.append(replica_id)
            elif follower and follower not in self._followers.all:
                status.errors[replica_id] = _LOST
            else:
                status.pending.append(replica_id)
        return status
