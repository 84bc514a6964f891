"""Turns the mesh's own errors into HTTP replies, in the shape that each route's SDK reads."""

from aiohttp import web

from dpmesh import _errors
from dpmesh._errors import MeshError
from dpmesh.v1.error_pb2 import UNAUTHENTICATED


def error_response(error: MeshError, path: str) -> web.Response:
    headers = {"retry-after": str(_errors.retry_after_s(error))} if error.retryable else {}
    if error.reason == UNAUTHENTICATED:
        headers["www-authenticate"] = "Bearer"
    body = _errors.http_body_of(error, path)
    return web.json_response(body, status=_errors.http_status(error), headers=headers)


def status_response(status: int, message: str, path: str) -> web.Response:
    """For a refusal that has no `ErrorReason`, since only HTTP can give cause for it."""
    return web.json_response(_errors.http_body(_errors.one_line(message), status, None, path), status=status)
