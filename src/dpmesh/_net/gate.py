"""Decides who may make a call: the mesh token may do anything, and a caller's key may only generate."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from enum import Enum, auto
from hashlib import sha256
from typing import Any

import grpc

from dpmesh import _errors
from dpmesh._errors import MeshError
from dpmesh._net.credentials import Credentials
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.operations_pb2 import ApiKey


class Role(Enum):
    """Who may use an RPC or a route: anyone, a caller with a key, or the holder of the mesh token."""

    ANYONE = auto()
    CALLER = auto()
    ADMIN = auto()


# By RPC or by HTTP route. Whatever is missing here needs the mesh token.
ROLES = {
    "/grpc.health.v1.Health/Check": Role.ANYONE,
    "/grpc.health.v1.Health/Watch": Role.ANYONE,
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": Role.CALLER,
    "/dpmesh.v1.Inference/Generate": Role.CALLER,
    "/dpmesh.v1.Replica/Exchange": Role.CALLER,
    "/dpmesh.v1.Scheduler/Assign": Role.CALLER,
    "/dpmesh.v1.Scheduler/AssignStream": Role.CALLER,
    "/dpmesh.v1.Scheduler/GetStatus": Role.CALLER,
    "/dpmesh.v1.Scheduler/WatchStatus": Role.CALLER,
    "/dpmesh.v1.Operations/WatchDirectory": Role.CALLER,
}


def digest(secret: str) -> bytes:
    """Secrets are compared by digest, so that the time taken says nothing about them."""
    return sha256(secret.encode(errors="replace")).digest()


def text_metadata(metadata: Iterable[tuple[str, str | bytes]] | None) -> dict[str, str]:
    return {key: value for key, value in metadata or () if isinstance(value, str)}


class Gate(grpc.aio.ServerInterceptor):
    """Checks each call's token or key against its role. With neither a token nor keys, it is open."""

    def __init__(self, credentials: Credentials | None = None, keys: Iterable[ApiKey] = ()) -> None:
        self.credentials = credentials or Credentials()
        self._token = digest(self.credentials.token) if self.credentials.token else None
        self.keys = self._own_keys = {key.digest: key for key in keys}
        self.counts_tokens = False  # only a shim does
        self.keys_changed = asyncio.Event()  # set at the next change, and then replaced
        self._learned: dict[bytes, ApiKey] = {}

    def replace_keys(self, keys: Iterable[ApiKey]) -> None:
        """Takes new keys of its own, in place of the old."""
        self._own_keys = {key.digest: key for key in keys}
        self.keys = self._learned | self._own_keys
        self.keys_changed.set()
        self.keys_changed = asyncio.Event()

    def learn(self, keys: Iterable[ApiKey]) -> None:
        """Takes the scheduler's keys, in addition to this server's own."""
        self._learned = {key.digest: key for key in keys}
        self.keys = self._learned | self._own_keys

    def holds_token(self, header: bytes) -> bool:
        """Whether the value of an Authorization or x-api-key header is the mesh token."""
        return digest(header.decode("latin-1").strip().rpartition(" ")[2]) == self._token

    def admit(self, headers: Mapping[str, str], role: Role) -> ApiKey | None:
        """The caller's key, or None for someone whom no key limits."""
        if role is Role.ANYONE or not (self._token or self.keys):
            return None
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        shown = digest(secret)
        if shown == self._token:
            return None
        key = self.keys.get(shown)
        if key and role is Role.CALLER:
            if key.tokens_per_minute and not self.counts_tokens:
                raise MeshError(
                    reasons.FORBIDDEN, "this key has a quota of tokens, so it works only on a shim"
                )
            return key
        wanted = "the mesh token (--token-file or DPCTL_TOKEN)"
        if key:
            raise MeshError(reasons.FORBIDDEN, f"an API key may only generate; this needs {wanted}")
        wanted = wanted if role is Role.ADMIN else f"an API key or {wanted}"
        problem = "the one given is wrong" if secret else "none was given"
        raise MeshError(reasons.UNAUTHENTICATED, f"this needs {wanted}, and {problem}")

    def key_of(self, context: "grpc.aio.ServicerContext[Any, Any]") -> ApiKey | None:
        return self.admit(text_metadata(context.invocation_metadata()), Role.CALLER)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        role = ROLES.get(handler_call_details.method, Role.ADMIN)
        try:
            self.admit(text_metadata(handler_call_details.invocation_metadata), role)
        except MeshError as error:
            return _refusing(error)
        return await continuation(handler_call_details)


def too_many_requests(key: ApiKey) -> MeshError:
    return MeshError(
        reasons.TOO_MANY_REQUESTS, f"this key is at its limit of {key.max_requests} open requests"
    )


def _refusing(error: MeshError) -> Any:
    async def refuse(_requests: object, context: Any) -> None:
        await _errors.abort(context, error)

    return grpc.stream_stream_rpc_method_handler(refuse)  # the only kind that runs before a request is read
