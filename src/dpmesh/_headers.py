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
WEIGHT_VERSION = b"x-dpmesh-weight-version"  # a list, if an answer ran on several
_RANK = b"x-data-parallel-rank"


def of_request(headers: Headers) -> list[HttpHeader]:
    passed = []
    for given, value in headers:
        if (name := given.lower()) == _RANK:
            raise invalid(
                f"{name.decode()} cannot be set by callers, since the scheduler chooses the replica"
            )
        if name not in _NOT_IN_REQUESTS and not name.startswith(_OF_THE_MESH):
            passed.append(HttpHeader(name=name, value=value))
    return passed


def of_reply(headers: Headers) -> list[HttpHeader]:
    return [
        HttpHeader(name=name, value=value)
        for given, value in headers
        if (name := given.lower()) not in _NOT_IN_REPLIES and not name.startswith(_OF_THE_MESH)
    ]


def weight_versions(headers: Headers) -> tuple[int, ...]:
    """Those that any WEIGHT_VERSION among these lists, in rising order."""
    listed = (value.split(b",") for name, value in headers if name == WEIGHT_VERSION)
    return tuple(sorted({int(each) for versions in listed for each in versions if each.isdigit()}))
