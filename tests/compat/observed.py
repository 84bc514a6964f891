"""These functions read the facts that only a running mesh shows: JSON, routes, headers and metrics."""

import json
import os
import signal
import time
from collections import defaultdict

import grpc
from prometheus_client.parser import text_string_to_metric_families

from dpmesh.v1.inference_pb2 import GenerateRequest
from dpmesh.v1.inference_pb2_grpc import InferenceStub
from tests.compat.users import ENDLESS, SHORT, fetch, opened, printed
from tests.support.processes import dpctl, sim_up
from tests.support.waiting import LIMIT_S, wait_until

COMPLETIONS = "/v1/completions"
POSTS = ("/v1/chat/completions", COMPLETIONS, "/v1/embeddings", "/v1/responses", "/v1/messages")
POSTS += ("/tokenize", "/detokenize", "/v1/messages/count_tokens")
GETS = ("/v1/models", "/v1/models/m", "/v1/models/absent", "/health", "/dashboard", "/dashboard/data")
GETS += ("/metrics", "/replicas/targets", "/replicas/absent/metrics")
# These are null until the scheduler has heard of some work.
LATE = (
    ".replicas[].cache_hit_percent",
    ".series.first_token_p50_s[]",
    ".models[].limiting_resource",
    ".events[].replica_ids[]",
)
TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def shape(name, value, facts):
    """Adds each field with its JSON type. A null shows only that the field is there."""
    facts[name].update([] if value is None else [TYPES[type(value)]])
    if isinstance(value, dict):
        for key, item in value.items():
            shape(f"{name}.{key}", item, facts)
    elif isinstance(value, list):
        for item in value:
            shape(f"{name}[]", item, facts)


def observe(bin, folder):
    """The facts of each kind, from one mesh of the dpctl in `bin`."""
    with sim_up("--replicas", 1, bin=bin) as up:
        tour = _Tour(up, bin)
        tour.show("lora add", "sql", "org/sql")
        with opened(up.url + COMPLETIONS, ENDLESS):  # an idle mesh leaves some fields null
            tour.look()
            tour.routes()
        tour.headers()
        tour.metrics()
        tour.change()
    tour.simulate(folder)
    return tour.facts


class _Tour:
    def __init__(self, up, bin):
        self.up, self.bin = up, bin
        self.facts = {kind: defaultdict(set) for kind in ("json", "http", "metrics")}

    def show(self, command, *words, on_mesh=True):
        run = self.up.dpctl if on_mesh else dpctl
        value = printed(run(*command.split(), *words, "-o", "json", bin=self.bin))
        shape(f"dpctl {command} $", value, self.facts["json"])
        return value

    def _until_typed(self, kind, name, fields, read):
        """Reads until each field has had a value. If one never does, the comparison names it."""
        deadline = time.monotonic() + LIMIT_S

        def done():
            fetch(self.up.url + COMPLETIONS, SHORT)
            read()
            return time.monotonic() > deadline or all(self.facts[kind].get(name + each) for each in fields)

        wait_until(done, 2 * LIMIT_S)

    def look(self):
        request_id = self.show("generate", "Once", "--max-tokens", 4)["request_id"]
        self._until_typed("json", "dpctl top $", LATE, lambda: self.show("top"))
        self._until_typed(
            "json", "dpctl explain $", ["[].decoding_s"], lambda: self.show("explain", request_id)
        )
        self.replica = self.show("replicas list")[0]
        for command in ("status", "wait", "doctor", "lora list"):
            self.show(command)

    def _call(self, path, body=None):
        name, facts = f"{'GET' if body is None else 'POST'} {path}", self.facts["http"]
        reply = fetch(self.up.url + path, body)
        if body is not None:  # the body is the engine's, and only a routed request gets an id
            facts[name].update(["routed"] if reply.headers["x-request-id"] else [])
            return
        facts[name] |= {f"status {reply.status}", reply.headers.get_content_type()}
        if reply.headers.get_content_type() == "application/json":
            shape(f"{name} $", value := json.loads(reply.text), facts)
            facts[name].update([f"code {value['error']['code']}"] if "error" in value else [])

    def routes(self):
        self._until_typed("http", "GET /dashboard/data $", LATE, lambda: self._call("/dashboard/data"))
        for path in GETS:
            self._call(path)
        for path in POSTS:
            self._call(path, SHORT)

    def headers(self):
        facts, url = self.facts["http"], self.up.url + COMPLETIONS
        sent = {"x-request-id": "mine", "x-dpmesh-tenant": "ours", "x-dpmesh-priority": "batch"}
        reply = fetch(url, SHORT, sent)
        for name, value in reply.headers.items():
            if name.lower().startswith("x-"):
                meanings = {"mine": "the caller's id", self.replica["id"]: "the replica's id"}
                facts[f"reply header {name.lower()}"].add(
                    "a count" if value.isdigit() else meanings.get(value, "text")
                )
        explained = self.up.dpctl("explain", "mine", "-o", "json", bin=self.bin)
        attempt = json.loads(explained.stdout or "[{}]")[0]
        timed_out = fetch(url, ENDLESS | {"stream": False, "max_tokens": 2000}, {"x-dpmesh-timeout": "0.1"})
        effects = {
            "x-request-id": bool(attempt),
            "x-dpmesh-tenant": attempt.get("tenant") == "ours",
            "x-dpmesh-priority": attempt.get("batch"),
            "x-dpmesh-timeout": timed_out.status == 504,
        }
        facts.update({f"request header {name}": {"obeyed"} for name, seen in effects.items() if seen})

    def metrics(self):
        """Labels show only once a metric has a value, so this makes a gRPC call and a lost attempt."""
        with grpc.insecure_channel(self.up.grpc) as channel:
            request = GenerateRequest(text="Once", sampling={"max_tokens": 4})
            assert list(InferenceStub(channel).Generate(request, timeout=LIMIT_S))
        with opened(self.up.url + COMPLETIONS, ENDLESS):
            os.kill(self.replica["pid"], signal.SIGKILL)
            wait_until(lambda: [r for r in self.up.replicas() if r["restarts"] and r["state"] == "ready"])

        def scrape():
            text = fetch(f"{self.up.url}/metrics").text
            return "dpmesh_scheduler_up 0" not in text and text

        for family in text_string_to_metric_families(wait_until(scrape)):
            if not family.name.startswith(("python_", "process_")):  # the library's own
                labels = {f"label {label}" for sample in family.samples for label in sample.labels}
                self.facts["metrics"][family.name] = {family.type, *labels}

    def change(self):
        self.show("lora remove", "sql")
        self.show("replicas drain", self.replica["id"], "--wait")
        self.show("replicas restart", self.replica["id"], "--wait")
        self.show("scale", "m", 1)
        self.show("rollout", "m", "--weights", "org/new", "--max-model-len", 4096)
        self.show("drain-shim", self.up.grpc, on_mesh=False)

    def simulate(self, folder):
        row = {"input_length": 8192, "output_length": 4}
        rows = [{"timestamp": 100 * n, **row, "hash_ids": [n] * 16} for n in range(40)]
        (trace := folder / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
        for question in ("--replicas 1", "--rate 1", "--size-for 1"):
            self.show(f"simulate {question}", trace, on_mesh=False)
