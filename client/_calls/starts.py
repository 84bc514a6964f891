"""Turns a caller's request into the Start that goes to a replica."""

from collections.abc import Mapping
from typing import Any

from dpmesh import _bodies, _requests
from dpmesh._errors import MeshError
from dpmesh._net.transport import MAX_REQUEST_BYTES
from dpmesh._routes import ROUTES
from dpmesh.client._calls.demand import Naming, demand_of_generate, demand_of_http
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.inference_pb2 import GenerateRequest
from dpmesh.v1.replica_pb2 import HttpRequest, Start


def generate_start(request: GenerateRequest, trace_context: Mapping[str, str], naming: Naming = str) -> Start:
    if request.ByteSize() > MAX_REQUEST_BYTES:
        raise too_large(MAX_REQUEST_BYTES)
    return Start(
        request_id=_requests.new_request_id(),
        demand=demand_of_generate(request, naming),
        trace_context=trace_context,
        generate=request,
    )


def http_start(
    path: str,
    body: bytes,
    trace_context: Mapping[str, str],
    naming: Naming = str,
    fields: Mapping[str, Any] | None = None,
) -> tuple[str, Start]:
    """Returns the model that a JSON body names, and the Start. `fields` saves parsing it again."""
    model, demand = demand_of_http(ROUTES[path], fields_of(body) if fields is None else fields, naming)
    return model, Start(
        request_id=_requests.new_request_id(),
        demand=demand,
        trace_context=trace_context,
        http=HttpRequest(path=path, content_type="application/json", body=body),
    )


def fields_of(body: bytes) -> dict[str, Any]:
    if len(body) > MAX_REQUEST_BYTES:
        raise too_large(MAX_REQUEST_BYTES)
    return _bodies.parse(body)


def too_large(limit_bytes: int) -> MeshError:
    return MeshError(reasons.TOO_LARGE, f"the request is over the limit of {limit_bytes >> 20} MiB")
