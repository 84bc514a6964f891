"""What an operator can set on the shim. Most settings are flags of `vllm serve`, with the same meaning."""

import json
from argparse import ArgumentTypeError
from dataclasses import dataclass

from dpmesh._config.setting import number, setting, text
from dpmesh._errors import UsageError
from dpmesh._net.credentials import Tls
from dpmesh._net.transport import MAX_REQUEST_BYTES

_LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")


def _json_list(given: str) -> str:
    try:
        found = json.loads(given)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, list) or not all(isinstance(item, str) for item in found):
        raise ArgumentTypeError("""must be a JSON list of strings, such as '["*"]'""")
    return given


def _root_path(given: str) -> str:
    if not text(given).isprintable() or set(given) & set("{}?#% "):
        raise ArgumentTypeError("must be a plain path, such as /llm")
    return f"/{given.strip('/')}"


@dataclass(frozen=True)
class ShimSettings:
    """The settings of the shim, the server that gives a mesh its OpenAI API."""

    host: str = setting("127.0.0.1", "the shim's interface")
    port: int = setting(
        8000, "HTTP (default: %(default)s; 0: any free)", number(int, 0, 65535), metavar="PORT"
    )
    grpc_port: int = setting(7071, "gRPC", number(int, 0, 65535), metavar="PORT")
    uds: str | None = setting(None, "serve HTTP on this Unix socket, and not on --port", text, metavar="PATH")
    root_path: str | None = setting(
        None, "the prefix that a proxy serves it under", _root_path, metavar="PATH"
    )
    max_request_mib: int = setting(
        MAX_REQUEST_BYTES >> 20,
        "the largest body (default and most: %(default)s)",
        number(int, 1, MAX_REQUEST_BYTES >> 20),
    )
    h11_max_header_count: int = setting(256, "the most headers in a request", number(int, 1, 32_768))
    h11_max_incomplete_event_size: int = setting(
        8190, "the longest header or URL, in bytes", number(int, 256, MAX_REQUEST_BYTES)
    )
    public_metrics: bool = setting(False, "serve metrics and /load without a key", action="store_true")

    allowed_origins: str = setting("[]", "the web pages that may call it", _json_list, metavar="JSON")
    allowed_methods: str = setting('["*"]', "the methods that they may use", _json_list, metavar="JSON")
    allowed_headers: str = setting('["*"]', "the headers that they may send", _json_list, metavar="JSON")
    allow_credentials: bool = setting(False, "let those pages send cookies", action="store_true")

    ssl_certfile: str | None = setting(None, "use TLS on the shim's ports alone", text, metavar="FILE")
    ssl_keyfile: str | None = setting(None, "its private key, if not in that file", text, metavar="FILE")
    ssl_ca_certs: str | None = setting(None, "the authority of callers' certificates", text, metavar="FILE")
    ssl_cert_reqs: int = setting(
        0, "a caller's certificate: 0 ignored, 1 optional, 2 required", number(int, 0, 2)
    )
    ssl_ciphers: str | None = setting(None, "OpenSSL's cipher list, for HTTPS", text, metavar="LIST")

    disable_uvicorn_access_log: bool = setting(False, "log no line for each request", action="store_true")
    disable_access_log_for_endpoints: str | None = setting(
        None, "log none for these, such as /health,/metrics", text, metavar="PATHS"
    )
    uvicorn_log_level: str = setting("info", "above info, there is no access log", choices=_LOG_LEVELS)

    def __post_init__(self) -> None:
        if not self.ssl_certfile and (
            self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs or self.ssl_ciphers
        ):
            raise UsageError("the other --ssl flags need --ssl-certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise UsageError("--ssl-cert-reqs needs --ssl-ca-certs, to verify callers with")

    @property
    def logs_access(self) -> bool:
        return not self.disable_uvicorn_access_log and self.uvicorn_log_level in _LOG_LEVELS[3:]

    def tls(self, of_the_mesh: Tls | None) -> Tls | None:
        """What the shim shows to its callers."""
        if not self.ssl_certfile:
            return of_the_mesh
        if of_the_mesh and of_the_mesh.mutual and self.ssl_cert_reqs != 2:
            raise UsageError("--ssl-certfile would undo --tls-mutual on the shim; add --ssl-cert-reqs 2")
        key = self.ssl_keyfile or self.ssl_certfile
        return Tls(ca=self.ssl_ca_certs, cert=self.ssl_certfile, key=key, mutual=self.ssl_cert_reqs == 2)
