"""Says which HTTP headers cross the mesh, between a caller and vLLM's app."""

from collections.abc import Iterable

from dpmesh._errors import invalid
from dpmesh.v1.replica_pb2 import HttpHeader

Headers = Iterable[tuple[bytes, bytes]]

# These describe one connection or one encoding of the body, and each hop writes its own.
_OF_ONE_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade", b"expect"}
_OF_ONE_HOP |= {b"proxy-authorization", b"proxy-connection", b"content-length", b"content-type"}
# The shim unpacks a compressed body, and a compressed stream could not be continued. The mesh has its own
# spans, which take the caller's as their parent.
_NOT_IN_REQUESTS = _OF_ONE_HOP | {b"content-encoding", b"accept-encoding", b"traceparent", b"tracestate"}
_NOT_IN_REPLIES = _OF_ONE_HOP | {b"date", b"server", b"x-request-id"}
_OF_THE_MESH = b"x-dpmesh-"
_RANK = b"x-data-parallel-rank"


def of_request(headers: Headers) -> list[HttpHeader]:
    passed = _passed(headers, _NOT_IN_REQUESTS)
    if any(name == _RANK for name, _ in passed):
        raise invalid(f"{_RANK.decode()} cannot be set by callers, since the scheduler chooses the replica")
    return [HttpHeader(name=name, value=value) for name, value in passed]


def of_reply(headers: Headers) -> list[HttpHeader]:
    return [HttpHeader(name=name, value=value) for name, value in _passed(headers, _NOT_IN_REPLIES)]


def _passed(headers: Headers, withheld: set[bytes]) -> list[tuple[bytes, bytes]]:
    return [
        (name, value)
        for given, value in headers
        if (name := given.lower()) not in withheld and not name.startswith(_OF_THE_MESH)
    ]
