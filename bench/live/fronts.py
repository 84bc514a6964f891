"""The same timed vLLM engines behind each balancer. Each yields while it serves."""

import json
import re
import socket
import urllib.request
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from dpmesh._slo import Slo
from tests.support.attached import attached_mesh
from tests.support.engines import BOOT_LIMIT_S, MODEL, TIMED_ENV, TIMED_FLAGS, timed_bin
from tests.support.processes import ROOT, dpctl, running, starting_up
from tests.support.waiting import wait_until

# The policies that keep a session with its cache. cache_aware is its default.
ROUTER_POLICIES = ("kv_aware", "cache_aware", "sticky_least_loaded")
_BLOCK_TOKENS = 64
_LIMITS = ("--max-num-seqs", 1024, "--max-num-batched-tokens", 8192)
_FLAGS = [
    *TIMED_FLAGS,
    *("--max-model-len", 65_536, *_LIMITS),
    *("--block-size", _BLOCK_TOKENS, "--enable-prompt-tokens-details"),
]
# A name, a URL, and the SLO that it has been told. One that has been told none is graded by each.
Fronts = Iterator[tuple[str, str, Slo | None]]


class Fleet(NamedTuple):
    speed: float
    engines: int
    kv_tokens: int = 0  # on each; zero for an H100's

    @property
    def env(self) -> dict[str, str]:
        size = {"TIMED_KV_TOKENS": str(self.kv_tokens)} if self.kv_tokens else {}
        return {**TIMED_ENV, **size, "TIMED_SPEED": str(self.speed), "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return int(reserved.getsockname()[1])


def wait_healthy(url: str, process, path: str = "/health") -> None:
    def healthy() -> bool:
        assert process.popen.poll() is None, process.output
        with suppress(OSError), urllib.request.urlopen(url + path, timeout=5):
            return True
        return False

    wait_until(healthy, BOOT_LIMIT_S)


def _serve(stack: ExitStack, fleet: Fleet, *flags: object):
    port = free_port()
    command = [timed_bin() / "vllm", "serve", MODEL, "--served-model-name", "m", *_FLAGS, *flags]
    process = stack.enter_context(running(*command, "--host", "127.0.0.1", "--port", port, env=fleet.env))
    return f"http://127.0.0.1:{port}", process


def _each_slo(name: str, url: str, scheduler: str, slos: Sequence[Slo]) -> Fronts:
    for slo in slos:
        flags = "--ttft", slo.ttft_s, "--tpot", slo.tpot_s, "--slo-share", slo.share
        told = dpctl("slo", "m", *flags, "--scheduler", scheduler)
        assert told.returncode == 0, told.stderr
        yield name, url, slo


def dpmesh(fleet: Fleet, slos: Sequence[Slo], *flags: object) -> Fronts:
    words = MODEL, "--name", "m", "--replicas", fleet.engines, *_FLAGS, *flags
    with starting_up(*words, bin=timed_bin(), env=fleet.env) as up:
        name = " ".join(map(str, ["dpmesh", *flags[:1]]))
        yield from _each_slo(name, up.wait_ready(BOOT_LIMIT_S).url, up.scheduler, slos)
        if flags:
            cached = sum((Counter(replica["cached_tokens"]) for replica in up.replicas()), Counter())
            host, peer = (cached[source] / cached.total() for source in ("host", "peer"))
            print(f"  {host:.1%} of the cached tokens came from host memory, and {peer:.1%} from a peer.")


def attached(fleet: Fleet, slos: Sequence[Slo]) -> Fronts:
    with ExitStack() as stack:
        workers = [_serve(stack, fleet) for _ in range(fleet.engines)]
        for url, process in workers:
            wait_healthy(url, process)
        with attached_mesh([url for url, _ in workers], *_LIMITS) as mesh:
            yield from _each_slo("dpmesh attached to plain vllm serve", mesh.url, mesh.scheduler, slos)


def vllm_data_parallel(fleet: Fleet) -> Fronts:
    with ExitStack() as stack:
        # With one front end, its balancer knows of every request in flight.
        url, process = _serve(stack, fleet, "--data-parallel-size", fleet.engines, "--api-server-count", 1)
        wait_healthy(url, process)
        yield "vllm serve --data-parallel-size", url, None


def vllm_router(fleet: Fleet, policies: Sequence[str], *more: object) -> Fronts:
    with ExitStack() as stack:
        # The router has prompts tokenized on a route that --enable-scale-out opens.
        events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": "tcp://*:0"}
        flags = ["--enable-scale-out", "--kv-events-config", json.dumps(events), *more]
        workers = {}
        for url, process in [_serve(stack, fleet, *flags) for _ in range(fleet.engines)]:
            wait_healthy(url, process)
            with urllib.request.urlopen(f"{url}/kv_event_sources") as sources:
                workers[url] = re.findall(r"tcp://[\d.]+:\d+", sources.read().decode())[0]
        for policy in policies:
            port = free_port()
            command = [ROOT / ".venv/peers/bin/vllm-router", "--policy", policy, "--port", port]
            command += [
                "--prometheus-port",
                free_port(),
                "--prometheus-host",
                "127.0.0.1",
                "--log-level",
                "warning",
            ]
            command += ["--worker-urls", *workers]
            if policy == "kv_aware":
                command += ["--kv-event-block-size", _BLOCK_TOKENS, "--kv-event-model", "m"]
                command += [f"--kv-event-source={url}={endpoint}" for url, endpoint in workers.items()]
            with running(*command) as router:
                wait_healthy(f"http://127.0.0.1:{port}", router)
                yield f"vllm-router {policy}", f"http://127.0.0.1:{port}", None
                router.popen.terminate()
