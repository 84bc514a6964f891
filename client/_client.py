"""The async Python client."""

from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

import grpc

from dpmesh import _errors, _telemetry, _transport
from dpmesh._address import Address, default_scheduler
from dpmesh._credentials import Credentials, Tls, default_tls, default_token
from dpmesh.client._router import Router
from dpmesh.client._starts import generate_start
from dpmesh.v1 import scheduler_pb2 as pb
from dpmesh.v1.fleet_pb2 import ModelStatus, ReplicaStatus
from dpmesh.v1.inference_pb2 import (
    Chat,
    ChatMessage,
    GenerateRequest,
    GenerateResponse,
    SamplingParams,
    TokenIds,
)
from dpmesh.v1.operations_pb2 import LogRequest, LogResponse, RestartRequest
from dpmesh.v1.operations_pb2_grpc import OperationsStub
from dpmesh.v1.scheduler_pb2_grpc import SchedulerStub

if TYPE_CHECKING:
    from dpmesh.v1.scheduler_pb2_grpc import SchedulerAsyncStub

_CONTROL_TIMEOUT_S = 10.0
Priority = Literal["interactive", "batch"]


def connect(scheduler: str | None = None, *, token: str | None = None, tls: Tls | None = None) -> "Client":
    """A client of the mesh whose scheduler is at HOST:PORT: by default DPCTL_SCHEDULER, or 127.0.0.1:7070.

    `token` is an API key or the mesh token; by default DPCTL_TOKEN. `tls` defaults to the DPCTL_TLS_*
    variables. It connects on first use. Use it in `async with`, or call `close`.
    """
    return Client(scheduler, token=token, tls=tls)


class Client:
    """Any number of tasks on one event loop may share it. Its calls fail with `MeshError`."""

    def __init__(
        self, scheduler: str | None = None, *, token: str | None = None, tls: Tls | None = None
    ) -> None:
        self._address = str(Address.parse(scheduler or default_scheduler()))
        self._credentials = Credentials(token or default_token(self._address), tls or default_tls())
        self._router = Router(self._address, self._credentials)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Aborts the requests that are still open."""
        await self._router.close()
        if self._router.is_closed and (channel := self.__dict__.pop("_channel", None)):
            await channel.close()

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        model: str = "",
        timeout_s: float | None = None,
        priority: Priority = "interactive",
        tenant: str = "",
        **sampling: Any,
    ) -> AsyncGenerator[GenerateResponse, None]:
        """Streams the continuation of text or token ids. Closing or dropping the stream aborts it.

        `sampling` takes the fields of `dpmesh.v1.inference_pb2.SamplingParams`; None leaves one unset.
        `timeout_s` covers the queue and the whole answer. An API key overrides `tenant`.
        """
        request = GenerateRequest(model=model, sampling=_sampling_params(sampling))
        if isinstance(prompt, str):
            request.text = prompt
        else:
            request.token_ids.CopyFrom(TokenIds(ids=prompt))
        return self._stream(request, timeout_s, priority, tenant)

    def chat(
        self,
        messages: Iterable[Mapping[str, str]],
        *,
        model: str = "",
        timeout_s: float | None = None,
        priority: Priority = "interactive",
        tenant: str = "",
        **sampling: Any,
    ) -> AsyncGenerator[GenerateResponse, None]:
        """Like `generate`, for messages such as {"role": "user", "content": "Hello"}."""
        chat = Chat(messages=[ChatMessage(**message) for message in messages])
        request = GenerateRequest(model=model, chat=chat, sampling=_sampling_params(sampling))
        return self._stream(request, timeout_s, priority, tenant)

    async def _stream(
        self, request: GenerateRequest, timeout_s: float | None, priority: str, tenant: str
    ) -> AsyncGenerator[GenerateResponse, None]:
        start = generate_start(request, _telemetry.trace_context())
        async with self._router.call(
            request.model, start, timeout_s, priority=priority, tenant=tenant
        ) as call:
            async for part in call:
                yield GenerateResponse.FromString(part)

    async def status(self) -> list[ModelStatus]:
        """How full each model is."""
        with self._scheduler() as stub:
            return list((await stub.GetStatus(pb.StatusRequest(), timeout=_CONTROL_TIMEOUT_S)).models)

    async def watch_status(self) -> AsyncGenerator[list[ModelStatus], None]:
        """`status` now, and again after each change."""
        with self._scheduler() as stub, self._watching(stub.WatchStatus(pb.StatusRequest())) as call:
            async for response in call:
                yield list(response.models)

    async def replicas(self, *, model: str = "") -> list[ReplicaStatus]:
        """The replicas, or those that serve `model`."""
        with self._scheduler() as stub:
            request = pb.ListReplicasRequest(model=model)
            return list((await stub.ListReplicas(request, timeout=_CONTROL_TIMEOUT_S)).replicas)

    async def watch_replicas(self, *, model: str = "") -> AsyncGenerator[list[ReplicaStatus], None]:
        """`replicas` now, and again after each change."""
        request = pb.ListReplicasRequest(model=model)
        with self._scheduler() as stub, self._watching(stub.WatchReplicas(request)) as call:
            async for response in call:
                yield list(response.replicas)

    async def drain(self, replica_id: str, *, undo: bool = False) -> ReplicaStatus:
        """Makes a replica finish its requests and take no more, or with `undo` take them again."""
        with self._scheduler() as stub:
            return await stub.Drain(
                pb.DrainRequest(replica_id=replica_id, undo=undo), timeout=_CONTROL_TIMEOUT_S
            )

    async def restart(self, replica_id: str) -> None:
        """Has a replica's supervisor drain it and start it again. Returns when that has begun."""
        with self._scheduler():
            request = RestartRequest(replica_id=replica_id)
            await OperationsStub(self._channel).Restart(request, timeout=_CONTROL_TIMEOUT_S)

    async def read_log(self, replica_id: str, *, offset: int | None = None) -> LogResponse:
        """The end of a replica's log, or what follows an earlier reply's `next_offset`."""
        with self._scheduler():
            request = LogRequest(replica_id=replica_id, offset=offset)
            return await OperationsStub(self._channel).ReadLog(request, timeout=_CONTROL_TIMEOUT_S)

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        return _transport.channel(self._address, self._credentials)

    @contextmanager
    def _scheduler(self) -> Iterator["SchedulerAsyncStub"]:
        self._router.check_usable()
        try:
            yield SchedulerStub(self._channel)
        except grpc.aio.AioRpcError as error:
            raise _errors.from_scheduler_rpc(error, self._address) from None

    @contextmanager
    def _watching(self, call: Any) -> Iterator[Any]:
        try:
            yield call
        finally:
            call.cancel()  # gRPC does not cancel a call that is merely dropped
        raise _errors.no_scheduler(self._address)  # a watch ends only when the scheduler stops


def _sampling_params(fields: dict[str, Any]) -> SamplingParams:
    if unknown := fields.keys() - SamplingParams.DESCRIPTOR.fields_by_name.keys():
        known = ", ".join(SamplingParams.DESCRIPTOR.fields_by_name)
        raise TypeError(f"unknown sampling parameter {min(unknown)!r}; the known ones are {known}")
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    return SamplingParams(**fields)
