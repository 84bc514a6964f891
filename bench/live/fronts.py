"""The same timed vLLM engines behind each balancer. Each yields while it serves."""

import json
import re
import socket
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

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


def _env(speed: float) -> dict[str, str]:
    return {**TIMED_ENV, "TIMED_SPEED": str(speed), "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}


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


def _serve(stack: ExitStack, speed: float, *flags: object):
    port = free_port()
    command = [timed_bin() / "vllm", "serve", MODEL, "--served-model-name", "m", *_FLAGS, *flags]
    process = stack.enter_context(running(*command, "--host", "127.0.0.1", "--port", port, env=_env(speed)))
    return f"http://127.0.0.1:{port}", process


def _each_slo(name: str, url: str, scheduler: str, slos: Sequence[Slo]) -> Fronts:
    for slo in slos:
        flags = "--ttft", slo.ttft_s, "--tpot", slo.tpot_s, "--slo-share", slo.share
        told = dpctl("slo", "m", *flags, "--scheduler", scheduler)
        assert told.returncode == 0, told.stderr
        yield name, url, slo


def dpmesh(speed: float, engines: int, slos: Sequence[Slo]) -> Fronts:
    with starting_up(
        MODEL, "--name", "m", "--replicas", engines, *_FLAGS, bin=timed_bin(), env=_env(speed)
    ) as up:
        yield from _each_slo("dpmesh", up.wait_ready(BOOT_LIMIT_S).url, up.scheduler, slos)


def attached(speed: float, engines: int, slos: Sequence[Slo]) -> Fronts:
    with ExitStack() as stack:
        workers = [_serve(stack, speed) for _ in range(engines)]
        for url, process in workers:
            wait_healthy(url, process)
        with attached_mesh([url for url, _ in workers], *_LIMITS) as mesh:
            yield from _each_slo("dpmesh attached to plain vllm serve", mesh.url, mesh.scheduler, slos)


def vllm_data_parallel(speed: float, engines: int) -> Fronts:
    with ExitStack() as stack:
        # With one front end, its balancer knows of every request in flight.
        url, process = _serve(stack, speed, "--data-parallel-size", engines, "--api-server-count", 1)
        wait_healthy(url, process)
        yield "vllm serve --data-parallel-size", url, None


def vllm_router(speed: float, engines: int, policies: Sequence[str] = ROUTER_POLICIES) -> Fronts:
    with ExitStack() as stack:
        # The router has prompts tokenized on a route that --enable-scale-out opens.
        events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": "tcp://*:0"}
        flags = ["--enable-scale-out", "--kv-events-config", json.dumps(events)]
        workers = {}
        for url, process in [_serve(stack, speed, *flags) for _ in range(engines)]:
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
