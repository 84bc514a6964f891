"""Gives each route of vLLM's app one row: who answers it, who may call it, and where its prompt is.

A route with no row stays closed. docs/reference/http.md lists the rows, and a test holds them to vLLM's app.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

DEV_MODE_VARIABLE = "VLLM_SERVER_DEV_MODE"


class RouteKind(Enum):
    """How the mesh serves a route."""

    ENGINE = auto()  # a replica's engine runs it, so it waits for room
    FRONT_END = auto()  # any replica's front end answers it at once
    STORED = auto()  # the replica that holds the stored response answers it
    SHIM = auto()  # the shim answers it for the whole mesh
    ADMIN = auto()  # it needs the mesh token, and goes to every replica
    PAUSING = auto()  # it needs the mesh token, and the scheduler carries it out for the whole model
    CLOSED = auto()  # it needs the mesh token, and is then refused with its `reason`


@dataclass(frozen=True)
class HttpRoute:
    """One path, in the form that Starlette and aiohttp both match."""

    path: str
    kind: RouteKind
    methods: tuple[str, ...] = ("POST",)
    operation: str = ""  # OpenTelemetry's gen_ai.operation.name, if it has one
    prompts: tuple[str, ...] = ()  # the fields that hold a prompt, or a list of them to run apart
    turns: tuple[str, ...] = ("messages",)  # the fields that hold one conversation
    generates: bool = True  # otherwise each sequence ends with its prefill
    results: str = ""  # the reply's list with an entry for each sequence, if replicas can share a request
    is_form: bool = False  # its body is multipart/form-data, and not JSON
    is_public: bool = False  # it needs no key
    is_for_trainers: bool = False  # a shim serves it only under DEV_MODE_VARIABLE
    reason: str = ""

    @property
    def is_offline(self) -> bool:
        """Whether it is one of those that a replica adds for `dpmesh.LLM`, which `vllm serve` lacks."""
        return self.path.startswith(_OFFLINE)

    @cached_property
    def has_json(self) -> bool:
        return (
            self.kind in (RouteKind.ENGINE, RouteKind.FRONT_END)
            and self.methods == ("POST",)
            and not self.is_form
        )


_GET = ("GET",)
_OFFLINE = "/dpmesh/offline/"
_PAIRS = ("text_1", "data_1", "queries", "query", "text_2", "data_2", "items", "documents")
_RERANK = ("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank", "/generative_scoring")
_RENDERED = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses", "/cohere/v2/chat")
_TRANSFERS = (
    "/init_weight_transfer_engine /shutdown_weight_transfer_engine /start_weight_update /update_weights "
    "/finish_weight_update /update_weight_version /collective_rpc"
)
_CLOSED = {
    "use `dpctl lora add` and `dpctl lora remove`, which reach every replica and last through restarts": (
        "/v1/load_lora_adapter /v1/unload_lora_adapter /adapters /adapters/{adapter_name}"
    ),
    "the mesh would take the engine for a frozen one; use /sleep": (
        "/release_kv_cache_memory /checkpoint/prepare /checkpoint/restore"
    ),
    "the mesh must know which weights each replica has; use `dpctl weights`": (
        "/start_draft_weight_update /weight_checker"
    ),
    "the mesh would take the aborts for a crash; a request ends when its caller disconnects": (
        "/abort_requests /inference/v1/abort_requests"
    ),
    "the mesh starts and restarts ranks itself; use `dpctl scale` and `dpctl replicas restart`": (
        "/scale_elastic_ep /v1/fault_tolerance/apply /fault_tolerance/apply"
    ),
    "the mesh carries no WebSocket": "/v1/realtime",
}

CHAT = HttpRoute("/v1/chat/completions", RouteKind.ENGINE, operation="chat", results="choices")
MESSAGES = HttpRoute("/v1/messages", RouteKind.ENGINE, operation="chat")
RESPONSES = HttpRoute("/v1/responses", RouteKind.ENGINE, operation="chat", turns=("input",))
STORED_RESPONSE = HttpRoute("/v1/responses/{response_id}", RouteKind.STORED, _GET)
METRICS = HttpRoute("/metrics", RouteKind.SHIM, _GET)  # the shim also reads each replica's own
OFFLINE_MODEL = HttpRoute(f"{_OFFLINE}model", RouteKind.FRONT_END)
OFFLINE_GENERATE = HttpRoute(f"{_OFFLINE}generate", RouteKind.ENGINE, prompts=("prompt",), results="choices")
OFFLINE_BEAM_SEARCH = HttpRoute(f"{_OFFLINE}beam_search", RouteKind.ENGINE, prompts=("prompt",))
OFFLINE_POOL = HttpRoute(f"{_OFFLINE}pool", RouteKind.ENGINE, prompts=("prompt", "document"), generates=False)

_ROWS = (
    CHAT,
    HttpRoute(
        "/v1/completions",
        RouteKind.ENGINE,
        operation="text_completion",
        prompts=("prompt",),
        results="choices",
    ),
    HttpRoute(
        "/v1/embeddings",
        RouteKind.ENGINE,
        operation="embeddings",
        prompts=("input",),
        generates=False,
        results="data",
    ),
    RESPONSES,
    MESSAGES,
    HttpRoute("/cohere/v2/chat", RouteKind.ENGINE, operation="chat"),
    HttpRoute(
        "/v1/chat/completions/batch", RouteKind.ENGINE, operation="chat", prompts=("messages",), turns=()
    ),
    HttpRoute(
        "/inference/v1/generate", RouteKind.ENGINE, operation="text_completion", prompts=("token_ids",)
    ),
    HttpRoute("/invocations", RouteKind.ENGINE, prompts=("prompt", "input", *_PAIRS)),
    HttpRoute(
        "/v2/embed",
        RouteKind.ENGINE,
        operation="embeddings",
        prompts=("texts", "images", "inputs"),
        generates=False,
    ),
    *(
        HttpRoute(path, RouteKind.ENGINE, prompts=("input",), generates=False)
        for path in ("/pooling", "/classify")
    ),
    *(HttpRoute(path, RouteKind.ENGINE, prompts=_PAIRS, generates=False) for path in _RERANK),
    HttpRoute("/v1/decisions", RouteKind.ENGINE, turns=("input", "questions"), generates=False),
    HttpRoute("/v1/systemone", RouteKind.ENGINE, turns=("state", "questions"), generates=False),
    *(
        HttpRoute(f"/v1/audio/{task}", RouteKind.ENGINE, is_form=True)
        for task in ("transcriptions", "translations")
    ),
    *(OFFLINE_GENERATE, OFFLINE_BEAM_SEARCH, OFFLINE_POOL, OFFLINE_MODEL),
    HttpRoute("/tokenize", RouteKind.FRONT_END, prompts=("prompt",)),
    *(HttpRoute(path, RouteKind.FRONT_END) for path in ("/detokenize", "/v1/messages/count_tokens")),
    *(HttpRoute(f"{path}/render", RouteKind.FRONT_END) for path in _RENDERED),
    *(HttpRoute(f"{path}/derender", RouteKind.FRONT_END) for path in _RENDERED[:2]),
    *(
        HttpRoute(path, RouteKind.FRONT_END, _GET)
        for path in ("/version", "/tokenizer_info", "/openapi.json")
    ),
    *(HttpRoute(path, RouteKind.FRONT_END, _GET) for path in ("/docs", "/docs/oauth2-redirect", "/redoc")),
    HttpRoute("/static/{file}", RouteKind.FRONT_END, _GET),
    HttpRoute("/health_generate", RouteKind.FRONT_END, _GET, is_public=True),
    STORED_RESPONSE,
    HttpRoute("/v1/responses/{response_id}/cancel", RouteKind.STORED),
    HttpRoute("/health", RouteKind.SHIM, _GET, is_public=True),
    HttpRoute("/ping", RouteKind.SHIM, ("GET", "POST"), is_public=True),
    *(HttpRoute(path, RouteKind.SHIM, _GET) for path in ("/v1/models", "/load")),
    METRICS,
    *(HttpRoute(f"/reset_{cache}_cache", RouteKind.ADMIN) for cache in ("prefix", "mm", "encoder")),
    *(
        HttpRoute(path, RouteKind.ADMIN)
        for path in ("/start_profile", "/stop_profile", "/is_scaling_elastic_ep")
    ),
    *(HttpRoute(path, RouteKind.ADMIN, _GET) for path in ("/server_info", "/kv_event_sources")),
    HttpRoute("/get_world_size", RouteKind.ADMIN, _GET, is_for_trainers=True),
    *(HttpRoute(path, RouteKind.ADMIN, is_for_trainers=True) for path in _TRANSFERS.split()),
    *(
        HttpRoute(path, RouteKind.PAUSING, is_for_trainers=True)
        for path in ("/pause", "/resume", "/sleep", "/wake_up")
    ),
    *(HttpRoute(path, RouteKind.ADMIN, _GET) for path in ("/is_sleeping", "/is_paused", "/weight_info")),
    *(
        HttpRoute(path, RouteKind.ADMIN, _GET)
        for path in ("/checkpoint/status", "/v1/fault_tolerance/status", "/fault_tolerance/status")
    ),
    *(
        HttpRoute(path, RouteKind.CLOSED, ("*",), reason=reason)
        for reason, paths in _CLOSED.items()
        for path in paths.split()
    ),
)
ROUTES = {route.path: route for route in _ROWS}
_PATTERNS = [(re.compile(re.sub(r"\{\w+\}", "[^/]+", r.path)), r) for r in _ROWS if "{" in r.path]


def route_of(path: str) -> HttpRoute | None:
    """The row that a request's path falls under."""
    return ROUTES.get(path) or next((route for pattern, route in _PATTERNS if pattern.fullmatch(path)), None)


def not_served(path: str) -> str:
    """What a replica of any release says of a route that it lacks. A client then tries another."""
    return f"{path!r} is not an inference route"
