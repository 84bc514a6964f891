"""Paced engines with dpmesh, and the Rust routers, in front of them at once."""

import json
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import psutil

from bench.live.fronts import free_port, wait_healthy
from bench.overhead.measure import tree
from tests.support.processes import ROOT, THIS_BIN, dpctl, running

KEY = secrets.token_hex(16)
_PEERS = ROOT / ".venv/peers/bin"
# cache_aware is the default of both, and like dpmesh it reads the prompt. round_robin is the cheapest.
ROUTERS = {
    "vllm-router": ["vllm-router", "--policy", "cache_aware", "--log-level", "error"],
    "vllm-router round_robin": ["vllm-router", "--policy", "round_robin", "--log-level", "error"],
    "smg": [
        "smg",
        "launch",
        "--policy",
        "cache_aware",
        "--log-level",
        "error",
        "--disable-tokenizer-autoload",
    ],
}


@dataclass(frozen=True)
class Front:
    url: str
    processes: list[psutil.Process]


@dataclass(frozen=True)
class Stand:
    fronts: dict[str, Front]
    scheduler: list[psutil.Process]
    engine_urls: list[str]
    dpctl_env: dict[str, str]


@contextmanager
def stand(replicas: int, step_s: float, routers: Sequence[str] = (), workers: int = 1) -> Iterator[Stand]:
    """The mesh has a token, and callers show an API key."""
    env = {"DPCTL_TOKEN": secrets.token_hex(16), "PYTHONPATH": f"{ROOT}:{ROOT}/src", "HF_HUB_OFFLINE": "1"}
    with ExitStack() as stack:

        def start(*command: object):
            return stack.enter_context(running(*command, env=env))

        scheduler = start(THIS_BIN / "dpctl", "scheduler", "--listen", "127.0.0.1:0", "--api-key", KEY)
        env["DPCTL_SCHEDULER"] = address = scheduler.expect(r"listening on (\S+)\n")[1]
        engines = start(sys.executable, "-m", "bench.overhead.paced", address, replicas, step_s)
        ports = ["--port", 0, "--grpc-port", 0, "--drain-timeout", 1]
        shim = start(THIS_BIN / "dpctl", "shim", *ports, *(["--workers", workers] if workers > 1 else []))
        urls = json.loads(engines.expect(r"serving (.*)\n")[1])
        fronts = {"dpmesh": Front(shim.expect(r"listening on (\S+),")[1], tree(shim.popen.pid))}
        dpctl("wait", "--ready", replicas, env=env).check_returncode()
        for name in routers:
            (program, *words), port = ROUTERS[name], free_port()
            words += ["--host", "127.0.0.1", "--port", port, "--worker-urls", *urls]
            router = start(
                _PEERS / program, *words, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()
            )
            stack.callback(router.popen.kill)
            wait_healthy(f"http://127.0.0.1:{port}", router, "/readiness")
            fronts[name] = Front(f"http://127.0.0.1:{port}", tree(router.popen.pid))
        yield Stand(fronts, tree(scheduler.popen.pid), urls, env)
