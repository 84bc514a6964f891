"""Makes the calls that ask the scheduler about the mesh, or act on it. They need no replica."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, Literal, Self, get_args

import grpc

from dpmesh import _errors
from dpmesh._config import slo
from dpmesh._net.connection import SchedulerConnection
from dpmesh._net.credentials import Credentials
from dpmesh._tasks import first_of
from dpmesh.v1 import operations_pb2 as ops
from dpmesh.v1 import scheduler_pb2 as pb
from dpmesh.v1 import weights_pb2
from dpmesh.v1.adapters_pb2 import AdapterStatus, AddAdapterRequest, ListAdaptersRequest, RemoveAdapterRequest
from dpmesh.v1.adapters_pb2_grpc import AdaptersStub
from dpmesh.v1.explain_pb2 import Attempt, ExplainRequest
from dpmesh.v1.fleet_pb2 import ModelStatus, ReplicaStatus
from dpmesh.v1.monitor_pb2 import Overview, OverviewRequest
from dpmesh.v1.monitor_pb2_grpc import MonitorStub
from dpmesh.v1.operations_pb2 import LogResponse, ModelProgress
from dpmesh.v1.operations_pb2_grpc import OperationsStub
from dpmesh.v1.scheduler_pb2_grpc import SchedulerStub
from dpmesh.v1.spec_pb2 import Revision
from dpmesh.v1.weights_pb2 import WeightsStatus
from dpmesh.v1.weights_pb2_grpc import WeightsStub

_TIMEOUT_S = 10.0
PauseMode = Literal["wait", "abort", "keep"]


def _mode(mode: str | None) -> weights_pb2.PauseMode.ValueType:
    if mode not in (None, *get_args(PauseMode)):
        raise _errors.invalid(f"mode {mode!r:.40} is not wait, abort or keep")
    return weights_pb2.PauseMode.Value(f"PAUSE_MODE_{(mode or 'unspecified').upper()}")


class Control:
    """The half of `Client` that does not generate. Its public methods are part of the public API."""

    def __init__(self, scheduler: str, credentials: Credentials) -> None:
        self._connection = SchedulerConnection(scheduler, credentials)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._connection.aclose()

    async def status(self) -> list[ModelStatus]:
        """How full each model is."""
        async with self._calling() as channel:
            response = await SchedulerStub(channel).GetStatus(pb.StatusRequest(), timeout=_TIMEOUT_S)
            return list(response.models)

    async def watch_status(self) -> AsyncGenerator[list[ModelStatus], None]:
        """`status` now, and again after each change."""
        async with aclosing(self._watch("WatchStatus", pb.StatusRequest())) as call:
            async for response in call:
                yield list(response.models)

    async def replicas(self, *, model: str = "") -> list[ReplicaStatus]:
        """The replicas, or those that serve `model`."""
        async with self._calling() as channel:
            request = pb.ListReplicasRequest(model=model)
            return list((await SchedulerStub(channel).ListReplicas(request, timeout=_TIMEOUT_S)).replicas)

    async def watch_replicas(self, *, model: str = "") -> AsyncGenerator[list[ReplicaStatus], None]:
        """`replicas` now, and again after each change."""
        async with aclosing(self._watch("WatchReplicas", pb.ListReplicasRequest(model=model))) as call:
            async for response in call:
                yield list(response.replicas)

    async def overview(self) -> Overview:
        """The models and replicas with their recent rates, and the fleet's recent samples and events."""
        async with self._calling() as channel:
            return await MonitorStub(channel).GetOverview(OverviewRequest(), timeout=_TIMEOUT_S)

    async def explain(self, request_id: str) -> list[Attempt]:
        """What became of a recent request, an attempt at a time. Empty if the scheduler has forgotten it."""
        async with self._calling() as channel:
            request = ExplainRequest(request_id=request_id)
            return list((await SchedulerStub(channel).Explain(request, timeout=_TIMEOUT_S)).attempts)

    async def drain(self, replica_id: str, *, undo: bool = False, now: bool = False) -> ReplicaStatus:
        """Makes a replica finish its requests and take no more, or with `undo` take them again.

        With `now`, its requests move to other replicas instead of finishing there.
        """
        async with self._calling() as channel:
            request = pb.DrainRequest(replica_id=replica_id, undo=undo, now=now)
            return await SchedulerStub(channel).Drain(request, timeout=_TIMEOUT_S)

    async def restart(self, replica_id: str) -> None:
        """Has a replica's supervisor drain it and start it again. Returns when that has begun."""
        async with self._calling() as channel:
            request = ops.RestartRequest(replica_id=replica_id)
            await OperationsStub(channel).Restart(request, timeout=_TIMEOUT_S)

    async def read_log(self, replica_id: str, *, offset: int | None = None) -> LogResponse:
        """The end of a replica's log, or what follows an earlier reply's `next_offset`."""
        async with self._calling() as channel:
            request = ops.LogRequest(replica_id=replica_id, offset=offset)
            return await OperationsStub(channel).ReadLog(request, timeout=_TIMEOUT_S)

    async def scale(
        self,
        model: str,
        replicas: int | None = None,
        *,
        min_replicas: int | None = None,
        max_replicas: int | None = None,
        scale_down_after_s: float | None = None,
        reset: bool = False,
    ) -> ModelProgress:
        """Sets a fixed count, or bounds within which the load decides. Returns when that has begun.

        A bound that is not given stays as it is. `reset` goes back to the supervisors' own counts.
        """
        if replicas is not None:
            if (min_replicas, max_replicas) != (None, None):
                raise ValueError("give either replicas, or min_replicas and max_replicas")
            min_replicas = max_replicas = replicas
        request = ops.ScaleRequest(
            model=model,
            min_replicas=min_replicas,
            max_replicas=max_replicas,
            scale_down_after_s=scale_down_after_s,
            reset=reset,
        )
        async with self._calling() as channel:
            return await OperationsStub(channel).Scale(request, timeout=_TIMEOUT_S)

    async def set_slo(
        self,
        model: str,
        *,
        ttft_s: float | Literal["auto"] | None = None,
        tpot_s: float | Literal["auto"] | None = None,
        share: float | Literal["auto"] | None = None,
        prefill_factor: float | Literal["auto"] | None = None,
        reset: bool = False,
    ) -> ModelProgress:
        """Changes the model's SLO. What is not given stays as it is, and "auto" stands for the default.

        `reset` first goes back to what the mesh was started with. `status` and `progress` show the SLO.
        """
        given = {"ttft_s": ttft_s, "tpot_s": tpot_s, "share": share, "prefill_factor": prefill_factor}
        changes = slo.to_proto({name: value for name, value in given.items() if value is not None})
        request = ops.SetSloRequest(model=model, changes=changes, reset=reset)
        async with self._calling() as channel:
            return await OperationsStub(channel).SetSlo(request, timeout=_TIMEOUT_S)

    async def rollout(
        self,
        model: str,
        *,
        weights: str | None = None,
        flags: Sequence[str] = (),
        without: Sequence[str] = (),
        ready_timeout_s: float | None = None,
        reset: bool = False,
    ) -> ModelProgress:
        """Begins to replace the model's replicas, one at a time. Follow it with `progress`.

        `flags` are words of the engine's command line, and `without` names flags to leave out. Both come on
        top of earlier rollouts, unless `reset` is given.
        """
        changes = Revision(weights=weights or "", flags=flags, without=without)
        changes.ready_timeout_s = ready_timeout_s or 0
        request = ops.RolloutRequest(model=model, changes=changes, reset=reset)
        async with self._calling() as channel:
            return await OperationsStub(channel).Rollout(request, timeout=_TIMEOUT_S)

    async def abort_rollout(self, model: str) -> ModelProgress:
        """Begins to roll back the rollout that is under way."""
        request = ops.RolloutRequest(model=model, abort=True)
        async with self._calling() as channel:
            return await OperationsStub(channel).Rollout(request, timeout=_TIMEOUT_S)

    async def progress(self, model: str) -> ModelProgress:
        """The model's desired state, and how far scaling or a rollout has got."""
        request = ops.ModelRequest(model=model)
        async with self._calling() as channel:
            return await OperationsStub(channel).GetModel(request, timeout=_TIMEOUT_S)

    async def add_adapter(self, name: str, source: str, *, model: str = "") -> AdapterStatus:
        """Has every replica of a model serve a LoRA adapter, in place of any with that name.

        `source` is an absolute path on the replicas' hosts, or a name on the Hugging Face Hub.
        """
        async with self._calling() as channel:
            request = AddAdapterRequest(model=model, name=name, source=source)
            return await AdaptersStub(channel).AddAdapter(request)

    async def remove_adapter(self, name: str) -> AdapterStatus:
        """Removes a LoRA adapter from every replica. Requests that are open finish with it."""
        async with self._calling() as channel:
            return await AdaptersStub(channel).RemoveAdapter(RemoveAdapterRequest(name=name))

    async def adapters(self) -> list[AdapterStatus]:
        """The LoRA adapters, and where each is served."""
        async with self._calling() as channel:
            call = AdaptersStub(channel).ListAdapters(ListAdaptersRequest(), timeout=_TIMEOUT_S)
            return list((await call).adapters)

    async def pause(self, model: str = "", *, mode: PauseMode | None = None) -> WeightsStatus:
        """Stops the model's engines, while new requests wait. Running ones finish first, unless `mode` is
        "abort", which ends them as they stand, or "keep", which lets them go on after `resume`."""
        return await self._order("Pause", weights_pb2.PauseRequest(model=model, mode=_mode(mode)))

    async def resume(self, model: str = "") -> WeightsStatus:
        """Lets a paused or sleeping model serve again."""
        return await self._order("Resume", weights_pb2.ResumeRequest(model=model))

    async def sleep(self, model: str = "", *, level: int = 1, mode: PauseMode | None = None) -> WeightsStatus:
        """Pauses, and frees the GPUs' memory. Level 1 keeps the weights in host memory, and 2 drops them."""
        if level not in (1, 2):
            raise _errors.invalid("the level of a sleep must be 1 or 2")
        return await self._order(
            "Sleep", weights_pb2.SleepRequest(model=model, mode=_mode(mode), level=level)
        )

    async def wake(self, model: str = "", *, only_weights: bool = False) -> WeightsStatus:
        """Undoes `sleep`. With `only_weights`, the KV cache stays away and the model paused."""
        return await self._order("Resume", weights_pb2.ResumeRequest(model=model, only_weights=only_weights))

    async def update_weights(
        self, source: str, *, model: str = "", mode: PauseMode | None = None
    ) -> WeightsStatus:
        """Has every replica load new weights with no restart. Those in the result's `errors` do not serve.

        `source` is an absolute path on the replicas' hosts, or a name on the Hugging Face Hub. `mode` is as
        for `pause`, and "keep" lets running requests go on with the new weights.
        """
        request = weights_pb2.UpdateWeightsRequest(model=model, mode=_mode(mode), source=source)
        return await self._order("UpdateWeights", request)

    async def weights(self, model: str = "") -> WeightsStatus:
        """The model's version of the weights and its pause, and the replicas that have got so far."""
        return await self._order("GetWeights", weights_pb2.GetWeightsRequest(model=model))

    async def _receive_weights(self, model: str, *, receiving: bool) -> WeightsStatus:
        """Comes before and after a trainer's transfer. As in vLLM, only a pause ends running requests."""
        is_paused = (await self.weights(model)).spec.paused
        mode = _mode(None if is_paused else "keep")
        request = weights_pb2.UpdateWeightsRequest(model=model, mode=mode, receiving=receiving)
        return await self._order("UpdateWeights", request)

    async def _order(self, method: str, request: object) -> WeightsStatus:
        async with self._calling() as channel:
            status: WeightsStatus = await getattr(WeightsStub(channel), method)(request)
            return status

    def _check_usable(self) -> None:
        """A subclass raises here if it may make no more calls."""

    @asynccontextmanager
    async def _calling(self) -> AsyncIterator[grpc.aio.Channel]:
        self._check_usable()
        await self._connection.find_fleet()
        with self._connection.calling() as channel:
            yield channel

    async def _watch(self, method: str, request: object) -> AsyncGenerator[Any, None]:
        """Each reply of a watch. It follows the fleet to a standby, and raises when no scheduler is left."""
        connection = self._connection
        while True:
            async with self._calling() as channel:
                call, answered = getattr(SchedulerStub(channel), method)(request), False
                try:
                    while reply := await first_of(call.read(), connection.until_fleet_leaves(channel)):
                        answered = True
                        yield reply
                except grpc.aio.AioRpcError as error:
                    if not answered or _errors.from_rpc(error):
                        raise
                finally:
                    call.cancel()  # gRPC does not cancel a call that is merely dropped
            await connection.find_fleet()
            if connection.channel is channel:
                raise connection.gone()
