"""Keeps the engines of one host off each other's ports and cores. It does not import vLLM.

vLLM does this for the ranks of one server. Each replica is a server of its own, and takes itself for rank 0.
"""

import logging
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from typing import Any

from dpmesh._errors import StartError
from dpmesh.replica._engines.engine import HOST_GPUS_VARIABLE

_log = logging.getLogger(__name__)
_MAX_OFFSET = 1024
_SIDE_CHANNELS = {
    "VLLM_NIXL_SIDE_CHANNEL_PORT": 5600,
    "VLLM_P2P_SIDE_CHANNEL_PORT": 5710,
    "VLLM_MOONCAKE_BOOTSTRAP_PORT": 8998,
}
_CHOSEN_BY_VLLM = "VLLM_OMP_NUM_THREADS_SET_BY_VLLM"  # without it, vLLM keeps the threads while it serves


def take_own_ports(config: Any, held: ExitStack) -> None:
    """Moves each port of a `VllmConfig` up to the first that no other replica of this host has.

    The first replica keeps what was asked for. `held` keeps the ports, and a process that dies frees them.
    """
    parallel, events = config.parallel_config, config.kv_events_config
    first = parallel.data_parallel_rank
    ranks = range(first, first + parallel.data_parallel_size_local)  # vLLM adds these to each port
    if events and events.enable_kv_cache_events and events.publisher == "zmq":
        binds = any(sign in events.endpoint for sign in ("*", "::", "ipc://"))  # or else vLLM connects
        names = ["endpoint"] * binds + ["replay_endpoint"] * bool(events.replay_endpoint)
        moved = _claim([getattr(events, name) for name in names], ranks, held)
        for name, endpoint in zip(names, moved, strict=True):
            setattr(events, name, endpoint)
            _log.info("the KV events' %s is %s", name, endpoint)
    if config.kv_transfer_config:
        asked = [f"tcp://*:{os.environ.get(name, port)}" for name, port in _SIDE_CHANNELS.items()]
        for name, endpoint in zip(_SIDE_CHANNELS, _claim(asked, ranks, held), strict=True):
            os.environ[name] = endpoint.rpartition(":")[2]
            _log.info("%s is %s", name, os.environ[name])


def _claim(endpoints: Sequence[str], ranks: range, held: ExitStack) -> list[str]:
    """All move by the same offset, so that a subscriber can tell which belong together."""
    for offset in range(_MAX_OFFSET):
        places = {_place(_moved(endpoint, offset + rank)) for endpoint in endpoints for rank in ranks}
        with ExitStack() as claims:
            try:
                for place in sorted(filter(None, places)):
                    # A name in the abstract namespace has the same scope as a port, and no file.
                    name = f"\0dpmesh-engine-{sha256(os.fsencode(place)).hexdigest()[:32]}"
                    claims.enter_context(socket.socket(socket.AF_UNIX)).bind(name)
            except OSError:
                continue
            held.enter_context(claims.pop_all())
            return [_moved(endpoint, offset) for endpoint in endpoints]
    raise StartError(f"other replicas hold the {_MAX_OFFSET} ports from {endpoints[0]}")


def _moved(endpoint: str, offset: int) -> str:
    host, _, port = endpoint.rpartition(":")
    if endpoint.startswith("tcp://") and port.isdecimal() and int(port):
        return f"{host}:{int(port) + offset}"
    return f"{endpoint}.{offset}" if offset and endpoint.startswith("ipc://") else endpoint


def _place(endpoint: str) -> str:
    """What two engines cannot both bind. It is empty where the system chooses, or for one process's own."""
    if endpoint.startswith("ipc://"):
        return os.path.abspath(endpoint.removeprefix("ipc://"))
    port = endpoint.rpartition(":")[2]
    return port if endpoint.startswith("tcp://") and port.isdecimal() and int(port) else ""


@contextmanager
def sharing_cores(threads_for: Callable[[int], int]) -> Iterator[None]:
    """The workers that start in this block load with their share of the cores, given the host's GPUs."""
    gpus = int(os.environ.get(HOST_GPUS_VARIABLE, 0))
    if not gpus or "OMP_NUM_THREADS" in os.environ:
        yield
        return
    os.environ.update({"OMP_NUM_THREADS": str(threads_for(gpus)), _CHOSEN_BY_VLLM: "1"})
    try:
        yield
    finally:  # or the front end would use as many to prepare each image
        del os.environ["OMP_NUM_THREADS"], os.environ[_CHOSEN_BY_VLLM]
