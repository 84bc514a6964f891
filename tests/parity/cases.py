"""Requests as people and SDKs write them, good and bad, for every route of a generating model."""

import gzip
import json
from dataclasses import dataclass, field

from dpmesh._routes import ROUTES, RouteKind
from tests.support.caller import CHAT, COMPLETIONS, HELLO, WEATHER_TOOL

ORIGIN = "https://app.example"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"


@dataclass
class Case:
    """`rows` name the rows of the manual's table of differences that apply to it."""

    method: str
    path: str
    body: object = None
    headers: dict = field(default_factory=dict)  # a value of None leaves the header out
    rows: tuple = ()
    as_admin: bool = False

    def __str__(self):
        return f"{self.method} {self.path} {self.headers} {self.body!r:.200}"


def post(path, body=None, *rows, **headers):
    return Case("POST", path, body, {name.replace("_", "-"): value for name, value in headers.items()}, rows)


def get(path, *rows, method="GET", **headers):
    return Case(method, path, None, post(path, **headers).headers, rows)


GREEDY = {"model": "m", "temperature": 0}
chat = {**GREEDY, "messages": HELLO, "max_tokens": 4}
text = {**GREEDY, "prompt": "Once upon a time", "max_tokens": 4}
asked = {**GREEDY, "input": "Hello", "max_output_tokens": 4}
tokens = {"model": "m", "token_ids": [1, 2, 3], "sampling_params": {"max_tokens": 4, "temperature": 0}}
parts = [{"role": "user", "content": [{"type": "text", "text": "Grüß dich, 東京 🙂\u2028"}]}]
PREFLIGHT = {"authorization": None, "access_control_request_method": "POST", "method": "OPTIONS"}
OWN, UNKEYED = "A refusal by the mesh", "A route outside `/v1` with no key"

GOOD = [
    post(CHAT, chat),
    post(CHAT, {**chat, "stream": True, "stream_options": {"include_usage": True}}),
    post(CHAT, {**chat, "messages": parts, "n": 2, "temperature": 1, "seed": 2**53 + 1}),
    post(CHAT, {**chat, "logprobs": True, "top_logprobs": 2, "an_invented_field": [1]}),
    post(CHAT, {**chat, "tools": [WEATHER_TOOL], "stop": None, "user": "ana", "max_tokens": "4"}),
    post(CHAT, {**chat, "model": "alias"}),
    post(CHAT, {"messages": HELLO, "max_completion_tokens": 4, "temperature": 0}),
    post(CHAT, chat, x_request_id="the-callers-own", x_session_id="s", x_vllm_priority="0"),
    post(CHAT, chat, content_type="Application/JSON; charset=UTF-8", accept_encoding="gzip, br"),
    post(CHAT, b"\xef\xbb\xbf" + json.dumps(chat, indent=2).replace("\n", "\r\n").encode()),
    post(CHAT, chat, authorization="bearer second"),
    post(f"{CHAT}?api-version=2024-10-21&a=%20", chat, x_team="search"),
    post(f"/llm{CHAT}", chat),
    post(CHAT, chat, origin=ORIGIN),
    post(CHAT, {**chat, "stream": True}, origin=ORIGIN),
    post(CHAT, chat, origin="http://elsewhere.invalid"),
    post(CHAT, chat, x_forwarded_for="192.0.2.7"),
    post(CHAT, chat, **{f"x_{number}": "a" for number in range(200)}),
    post(f"{CHAT}/batch", {**chat, "messages": [HELLO, parts]}),
    post(COMPLETIONS, text),
    post(COMPLETIONS, {**text, "prompt": [[1, 2], [3]], "echo": True, "logprobs": 1}),
    post(COMPLETIONS, {**text, "stream": True, "stop": "\n"}),
    post(RESPONSES, asked),
    post(RESPONSES, {**asked, "stream": True}),
    post(RESPONSES, {**asked, "request_id": "resp_stored", "instructions": "Be brief."}),
    get(f"{RESPONSES}/resp_stored"),
    post(RESPONSES, {**asked, "previous_response_id": "resp_stored"}),
    post(RESPONSES, {**asked, "request_id": "resp_later", "background": True, "max_output_tokens": 1500}),
    post(f"{RESPONSES}/resp_later/cancel"),
    post(MESSAGES, {**chat, "system": "Be brief."}, anthropic_version="2023-06-01"),
    post(f"{MESSAGES}?beta=true", {**chat, "stream": True}),
    post(f"{MESSAGES}/count_tokens", {"model": "m", "messages": HELLO}),
    post("/invocations", chat),
    post("/invocations", {**text, "stream": True}),
    post("/inference/v1/generate", tokens),
    post(f"{CHAT}/render", chat),
    post(f"{COMPLETIONS}/render", text),
    post(f"{MESSAGES}/render", chat),
    post(f"{RESPONSES}/render", asked),
    post("/tokenize", {"prompt": "Hello", "return_token_strs": True}),
    post("/tokenize", {"model": "m", "messages": HELLO}),
    post("/detokenize", {"tokens": [1000, 1001]}),
    *map(get, ("/version", "/tokenizer_info", "/openapi.json", "/docs", "/docs/oauth2-redirect")),
    get("/health_generate?timeout_s=30", authorization=None),
    get("/health", "`/health`", "A route that the shim answers", authorization=None),
    get("/ping", "A route that the shim answers", authorization=None),
    post("/ping", None, "A route that the shim answers"),
    get("/load", "A route that the shim answers"),
    get("/v1/models", "`/v1/models`", "A route that the shim answers", origin=ORIGIN),
    get("/metrics", "`/metrics`", "A route that the shim answers"),
    get(
        CHAT,
        "A route that the shim answers",
        origin=ORIGIN,
        access_control_request_headers="a,b",
        **PREFLIGHT,
    ),
    get(CHAT, "A route that the shim answers", origin="http://elsewhere.invalid", **PREFLIGHT),
    get("/v1/models/", "A path with a slash at its end", "A route that the shim answers"),
    post(MESSAGES, chat, "A key in `x-api-key`", authorization=None, x_api_key="first"),
    post(CHAT, gzip.compress(json.dumps(chat).encode()), "A compressed body", content_encoding="gzip"),
    post("/tokenize", {"prompt": "a"}, UNKEYED, authorization=None),
    get("/version", UNKEYED, authorization=None),
]

BAD = [
    post(CHAT, chat, "A reply that a `--middleware` makes", x_team="banned"),
    get("/version", "A reply that a `--middleware` makes", x_team="banned"),
    # The timed engine gives no logprob for a chosen token, which vLLM reports as its own fault.
    post("/generative_scoring", {"query": "a", "items": ["b"], "label_token_ids": [9]}, "An engine's 500"),
    post(CHAT, {**chat, "temperature": -1}),
    post(CHAT, {**chat, "max_tokens": 10**6, "stream": True}),
    post(CHAT, {**chat, "messages": "Hello"}),
    post(CHAT, {**chat, "max_tokens": True, "n": 0}),
    post(CHAT, chat, content_type="application/x-www-form-urlencoded"),  # curl -d without a header
    post(COMPLETIONS, {**text, "prompt": [1] * 5000}),
    post(COMPLETIONS, {**text, "prompt": ""}),
    post(MESSAGES, {"model": "m", "messages": HELLO}),
    post(RESPONSES, {**asked, "previous_response_id": "resp_unknown"}),
    get(f"{RESPONSES}/resp_unknown"),
    get(f"{RESPONSES}/resp_stored?starting_after=x"),
    post(f"{RESPONSES}/resp_stored/cancel"),
    get("/health_generate?timeout_s=-1"),
    get("/static/swagger-ui.css"),  # which the wheel lacks
    post(
        "/v1/decisions",
        {"model": "m", "input": "a", "questions": [{"type": "predicate", "instructions": "b"}]},
    ),
    post("/v1/systemone", {"state": "a", "questions": {"q": {"type": "noul", "instructions": "b"}}}),
    # This also covers the routes that a generating model lacks.
    *(
        post(path, {"model": "m", "stream": []})
        for path, r in ROUTES.items()
        if r.has_json and not r.is_offline
    ),
    *(
        post(path, b"--x--\r\n", content_type="multipart/form-data; boundary=x")
        for path, r in ROUTES.items()
        if r.is_form
    ),
    post(CHAT, b'{"model": "m",}', OWN),
    post(CHAT, b"", OWN),
    post(CHAT, [chat], OWN),
    post(CHAT, {**chat, "model": "gpt-4o"}, OWN, origin=ORIGIN),
    post(MESSAGES, {**chat, "model": "claude"}, OWN),
    post(CHAT, chat, OWN, authorization=None),
    post(CHAT, chat, OWN, authorization="Bearer wrong"),
    post(CHAT, chat, OWN, authorization="Bearer from-the-variable"),
    get("/v1/unknown", OWN),
    get(CHAT, OWN),
    post(CHAT, chat, "`X-data-parallel-rank` or `kv_transfer_params`", x_data_parallel_rank="0"),
    post(CHAT, {**chat, "kv_transfer_params": {"a": 1}}, "`X-data-parallel-rank` or `kv_transfer_params`"),
    post("/reset_prefix_cache", None, "An administrative route with an API key"),
]

ADMIN = [
    *(
        Case(r.methods[0], path, as_admin=True)
        for path, r in ROUTES.items()
        if r.kind is RouteKind.ADMIN and not r.is_for_trainers and path != "/server_info"
    ),
    Case("GET", "/server_info?config_format=unknown", as_admin=True),  # a good one lists the environment
    Case("POST", "/weight_checker", rows=("A closed route",), as_admin=True),
]
CASES = [*GOOD, *BAD, *ADMIN]
