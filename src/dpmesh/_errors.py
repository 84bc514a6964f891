"""Defines the errors that dpmesh raises, and what each one is in gRPC and in HTTP."""

from http import HTTPStatus
from typing import Any, NamedTuple, NoReturn

import grpc

from dpmesh.v1 import error_pb2 as reasons

ERROR_PREFIX = "dpctl: error: "
RETRY_AFTER_S = 1
MAX_MESSAGE_CHARS = 600  # percent-encoded and sent twice, it must fit in gRPC's 8 KiB of trailers
_DOMAIN = "dpmesh"
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class _Kind(NamedTuple):
    """How one reason for an error appears to a gRPC or an HTTP caller."""

    code: grpc.StatusCode
    http_status: int
    retryable: bool


_KINDS = {
    reasons.INVALID_REQUEST: _Kind(grpc.StatusCode.INVALID_ARGUMENT, 400, False),
    reasons.MODEL_NOT_FOUND: _Kind(grpc.StatusCode.NOT_FOUND, 404, False),
    reasons.REPLICA_NOT_FOUND: _Kind(grpc.StatusCode.NOT_FOUND, 404, False),
    reasons.TOO_LARGE: _Kind(grpc.StatusCode.RESOURCE_EXHAUSTED, 413, False),
    reasons.QUEUE_FULL: _Kind(grpc.StatusCode.RESOURCE_EXHAUSTED, 429, True),
    reasons.NO_REPLICA: _Kind(grpc.StatusCode.UNAVAILABLE, 503, True),
    reasons.NO_SCHEDULER: _Kind(grpc.StatusCode.UNAVAILABLE, 503, True),
    reasons.REPLICA_REFUSED: _Kind(grpc.StatusCode.UNAVAILABLE, 503, True),
    reasons.REPLICA_LOST: _Kind(grpc.StatusCode.UNAVAILABLE, 503, True),
    reasons.READER_TOO_SLOW: _Kind(grpc.StatusCode.RESOURCE_EXHAUSTED, 408, False),
    reasons.TIMED_OUT: _Kind(grpc.StatusCode.DEADLINE_EXCEEDED, 504, False),
    reasons.INTERNAL: _Kind(grpc.StatusCode.INTERNAL, 500, False),
    reasons.UNAUTHENTICATED: _Kind(grpc.StatusCode.UNAUTHENTICATED, 401, False),
    reasons.FORBIDDEN: _Kind(grpc.StatusCode.PERMISSION_DENIED, 403, False),
    reasons.TOO_MANY_REQUESTS: _Kind(grpc.StatusCode.RESOURCE_EXHAUSTED, 429, True),
    reasons.QUARANTINED: _Kind(grpc.StatusCode.INVALID_ARGUMENT, 400, False),
    reasons.SHUTTING_DOWN: _Kind(grpc.StatusCode.UNAVAILABLE, 503, True),
}


class MeshError(Exception):
    """A call to the mesh failed. `reason` is a `dpmesh.v1.error_pb2.ErrorReason`."""

    _retry_after_s = RETRY_AFTER_S

    def __init__(self, reason: reasons.ErrorReason.ValueType, message: str) -> None:
        self.reason = reason if reason in _KINDS else reasons.INTERNAL
        self.message = one_line(message)
        super().__init__(self.reason, self.message)

    def __str__(self) -> str:
        return self.message

    @property
    def retryable(self) -> bool:
        """Whether the same call may succeed after a short wait."""
        return _KINDS[self.reason].retryable


class FullError(MeshError):
    """A sound replica refused a request only because it has no room for now."""


class StartError(Exception):
    """A server could not start, or a command could not do its job."""

    exit_code = 1


class UsageError(StartError, ValueError):
    """The command line or the installation is wrong, so running it again cannot help."""

    exit_code = 2


def invalid(message: str) -> MeshError:
    return MeshError(reasons.INVALID_REQUEST, message)


def try_again_in(seconds: int, error: MeshError) -> MeshError:
    error._retry_after_s = seconds
    return error


def retry_after_s(error: MeshError) -> int:
    return error._retry_after_s


def printable(text: str) -> str:
    """Escapes all that a terminal would act on, except newlines and tabs."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    line = printable(" ".join(text[: 4 * MAX_MESSAGE_CHARS].split()))
    while len(line.encode()) > MAX_MESSAGE_CHARS:
        line = line[: len(line) * 9 // 10] + "…"
    return line


def http_status(error: MeshError) -> int:
    return _KINDS[error.reason].http_status


def grpc_status(error: MeshError) -> str:
    return _KINDS[error.reason].code.name


def reason_name(error: MeshError) -> str:
    return reasons.ErrorReason.Name(error.reason).lower()


def http_body(message: str, status: int, code: str | None, path: str) -> dict[str, Any]:
    """An error in the shape that the SDK for this route reads: Anthropic's, or else OpenAI's."""
    if path.startswith("/v1/messages"):
        kind = _ANTHROPIC_KINDS.get(status, "invalid_request_error" if status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": message, "code": code}}
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"  # as vLLM names them
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def http_body_of(error: MeshError, path: str) -> dict[str, Any]:
    return http_body(error.message, http_status(error), reason_name(error), path)


def to_proto(error: MeshError) -> reasons.Error:
    return reasons.Error(reason=error.reason, message=error.message, full=isinstance(error, FullError))


def from_proto(error: reasons.Error) -> MeshError:
    return (FullError if error.full else MeshError)(error.reason, error.message)


async def abort(context: "grpc.aio.ServicerContext[Any, Any]", error: MeshError) -> NoReturn:
    """Ends an RPC with the status and the details that error.proto promises."""
    from google.rpc import error_details_pb2, status_pb2
    from grpc_status import rpc_status

    code = _KINDS[error.reason].code
    status = status_pb2.Status(code=code.value[0], message=error.message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(domain=_DOMAIN, reason=reason_name(error).upper()))
    if error.retryable:
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": retry_after_s(error)}))
    await context.abort(code, error.message, rpc_status.to_status(status).trailing_metadata)


def from_rpc(error: grpc.aio.AioRpcError) -> MeshError | None:
    """The error that a server of the mesh sent, or None if it was the connection that failed."""
    from google.rpc import error_details_pb2, status_pb2

    trailer = (error.trailing_metadata() or grpc.aio.Metadata()).get("grpc-status-details-bin")
    if isinstance(trailer, bytes):
        status, info = status_pb2.Status.FromString(trailer), error_details_pb2.ErrorInfo()
        if any(detail.Unpack(info) for detail in status.details) and info.domain == _DOMAIN:
            known = dict(reasons.ErrorReason.items())
            return MeshError(known.get(info.reason, reasons.INTERNAL), status.message)
    return None


def from_scheduler_rpc(error: grpc.aio.AioRpcError, address: str) -> MeshError:
    if sent := from_rpc(error):
        return sent
    details = (error.details() or "").rpartition(f"{address}: ")[2]
    if any(sign in details.lower() for sign in ("ssl", "tls", "verification", "socket closed", "reset by")):
        message = f"no scheduler answers at {address}; if one runs there, check the --tls flags ({details})"
        return MeshError(reasons.NO_SCHEDULER, message)
    return no_scheduler(address)


def no_scheduler(address: str) -> MeshError:
    return MeshError(
        reasons.NO_SCHEDULER,
        f"no scheduler answers at {address}: run `dpctl up`, or set --scheduler or DPCTL_SCHEDULER",
    )
