"""Defines `connect` and `Client`, the async Python API."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, Self

from dpmesh import _telemetry
from dpmesh._net.address import default_scheduler, parse_schedulers
from dpmesh._net.credentials import Credentials, Tls, default_tls, default_token
from dpmesh.client._calls.call import calling
from dpmesh.client._calls.router import Router
from dpmesh.client._calls.split import spread
from dpmesh.client._calls.starts import generate_start
from dpmesh.client._control import Control
from dpmesh.v1.inference_pb2 import (
    Chat,
    ChatMessage,
    GenerateRequest,
    GenerateResponse,
    SamplingParams,
    TokenIds,
)

Priority = Literal["interactive", "batch"]


def connect(scheduler: str | None = None, *, token: str | None = None, tls: Tls | None = None) -> "Client":
    """A client of the mesh whose scheduler is at HOST:PORT: by default DPCTL_SCHEDULER, or 127.0.0.1:7070.

    Standbys follow, with commas between. `token` is an API key or the mesh token; by default DPCTL_TOKEN.
    `tls` defaults to the DPCTL_TLS_* variables. It connects on first use. Use it in `async with`, or call
    `close`.
    """
    return Client(scheduler, token=token, tls=tls)


class Client(Control):
    """An async client of one mesh. Tasks on one event loop may share it. Its calls fail with `MeshError`."""

    def __init__(
        self, scheduler: str | None = None, *, token: str | None = None, tls: Tls | None = None
    ) -> None:
        address = str(parse_schedulers(scheduler or default_scheduler()))
        self._attach(address, Credentials(token or default_token(address), tls or default_tls()))

    @classmethod
    def _with(cls, scheduler: str, credentials: Credentials) -> Self:
        """Takes nothing from the DPCTL_* variables, which may describe some other mesh."""
        client = cls.__new__(cls)
        client._attach(scheduler, credentials)
        return client

    def _attach(self, scheduler: str, credentials: Credentials) -> None:
        super().__init__(scheduler, credentials)
        self._router = Router(scheduler, credentials)

    async def close(self) -> None:
        """Aborts the requests that are still open."""
        await self._router.close()
        if self._router.is_closed:  # not in a forked child, which must leave the channel alone
            await super().close()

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
        router, model, waited_s = self._router, request.model, 0.0
        if not router.directory.tried.is_set():  # the fleet decides how a request is hashed and cut
            began = time.monotonic()
            with suppress(TimeoutError):  # the call then reports it
                await asyncio.wait_for(router.open(), timeout_s)
            waited_s = time.monotonic() - began
        start = generate_start(request, _telemetry.trace_context(), router.first_name)
        whole = calling(router, model, start, timeout_s, priority=priority, tenant=tenant, waited_s=waited_s)
        async with spread(router, model, start, whole) as call:
            async for part in call:
                yield GenerateResponse.FromString(part)

    def _check_usable(self) -> None:
        self._router.check_usable()


def _sampling_params(fields: dict[str, Any]) -> SamplingParams:
    if unknown := fields.keys() - SamplingParams.DESCRIPTOR.fields_by_name.keys():
        known = ", ".join(SamplingParams.DESCRIPTOR.fields_by_name)
        raise TypeError(f"unknown sampling parameter {min(unknown)!r}; the known ones are {known}")
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    return SamplingParams(**fields)
