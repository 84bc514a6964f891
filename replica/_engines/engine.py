"""States the contract between the replica server and an engine."""

import asyncio
import re
import secrets
import socket
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Literal, NamedTuple, Protocol, cast, runtime_checkable

from dpmesh._config.engine import EngineSpec as EngineSpec  # part of this contract
from dpmesh._errors import UsageError
from dpmesh._headers import Headers
from dpmesh.replica._engines.holdings import Extent
from dpmesh.replica._engines.journal import Journal
from dpmesh.v1.fleet_pb2 import Capacity, Load
from dpmesh.v1.inference_pb2 import GenerateRequest, GenerateResponse
from dpmesh.v1.lease_pb2 import KvFetch
from dpmesh.v1.replica_pb2 import HttpRequest, Start

HOST_GPUS_VARIABLE = "DPMESH_HOST_GPUS"  # a supervisor's word on how many GPUs' workers share the cores


@dataclass(frozen=True)
class Footprint:
    """What the supervisor must know about an engine's flags before it starts any replica."""

    model_name: str
    device: Literal["gpu", "cpu", "none"]
    devices_per_replica: int
    seed: int | None  # None unless the user gave one
    memory_is_set: bool = False
    # For an expert-parallel group: the ranks to run on this host, which share `devices_per_replica`.
    ranks: Sequence[int] = ()
    group_size: int = 0
    takes_device_ids: bool = False
    # For GPUs that are not NVIDIA's: the variables that choose them, and those that may be used.
    selectors: Sequence[str] = ()
    gpus: Sequence[str] = ()


class Fetched(NamedTuple):
    """The parts of a prompt's cached tokens that were not on the GPU, and how long it waited for them."""

    host_tokens: int = 0
    peer_tokens: int = 0
    fetch_s: float = 0.0


NOTHING_FETCHED = Fetched()


@dataclass(eq=False, slots=True)
class Work:
    """One admitted request as the engine gets it, with the callbacks that report its progress."""

    request_id: str
    trace_context: Mapping[str, str]
    # The engine calls this as it takes the request into its own load, with no await between the two.
    on_submit: Callable[[], None] = lambda: None
    # With a prompt's true tokens and the part of them that was cached, when its first token is out. The
    # output that an earlier replica made counts as prompt here.
    on_first_token: Callable[[int, int], None] = lambda prompt_tokens, cached_tokens: None
    # The engine replays what it holds from an earlier replica, and records new tokens before it yields them.
    journal: Journal = field(default_factory=Journal)
    # For the usage of an answer that states none. The engine adds each new output token itself, and the
    # prompts of an answer that it continues.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    check_only: bool = False
    holding_id: int = 0  # under which the engine follows the KV of the first prompt; zero for not at all
    fetch: KvFetch | None = None  # only this may name a peer, since the lease in `start` is the caller's word
    fetched: Fetched = NOTHING_FETCHED  # the engine sets it before each call of `on_first_token`
    start: Start = field(default_factory=Start)  # with the estimates that the scheduler had of it
    # By time.monotonic(). An engine sets the last two itself only if it is late to report them.
    admitted_at: float = field(default_factory=time.monotonic)
    first_token_at: float = 0.0
    answered_at: float = 0.0
    is_timed: bool = False  # its first token is in the metrics

    async def stop_if_check(self) -> None:
        """The engine calls this once it has found no fault in the request. A check is cancelled here."""
        if self.check_only:
            self.on_submit()
            await asyncio.Future()


class HttpReply(Protocol):
    """Where an engine writes an HTTP answer: first its head, and then the pieces of its body."""

    def start(self, status: int, content_type: str, headers: Headers = ()) -> None: ...

    def write(self, body: bytes, *, last: bool) -> None: ...


class AdapterError(Exception):
    """Says why a LoRA adapter does not load."""


class LoadedAdapter(Protocol):
    """A LoRA adapter that the engine has loaded. Requests can name it only after `serve`."""

    version: int  # Adapter.version

    def serve(self) -> None:
        """Adds it to the engine's models and adapters."""

    def withdraw(self) -> None:
        """Undoes that. Requests that have begun keep it."""

    async def unload(self) -> None: ...


class Engine(Protocol):
    """A loaded model. Cancelling `generate` or `http` aborts the work, and failures are MeshErrors."""

    capacity: Capacity
    weights: int  # ReplicaInfo.weights

    @property
    def adapters(self) -> Mapping[str, int]:
        """The version of each LoRA adapter, by its name."""

    @property
    def models(self) -> Sequence[str]:
        """Its own name first, then aliases and adapters."""

    def load(self) -> Load:
        """Queued tokens, free blocks, running and waiting, over the requests submitted; and the counters."""

    def generate(self, request: GenerateRequest, work: Work) -> AsyncGenerator[GenerateResponse, None]:
        """Only the last response has usage."""

    async def http(self, request: HttpRequest, work: Work, reply: HttpReply) -> None:
        """Answers as `vllm serve` would, and writes nothing once the engine is dead."""

    def can_check(self, request: HttpRequest) -> bool:
        """Whether `http` honours `Work.check_only` for this request, and such a call leaves no trace."""

    async def load_adapter(self, name: str, source: str) -> LoadedAdapter:
        """Loads from an absolute path or a name on the Hub, or raises AdapterError."""

    async def wait_dead(self) -> str:
        """Returns the cause when the engine dies."""

    async def explain_silence(self) -> str:
        """What keeps a sound engine from its next step, if anything is known to."""


@runtime_checkable
class FollowsCache(Protocol):
    """An engine that can tell what it has cached."""

    follows_cache: bool

    def take_holdings(self) -> Mapping[int, Extent]:
        """`Holdings.take_changes`. A prompt's first comes no later than its first token."""


class WeightsError(Exception):
    """Says why a source has no weights that the engine could load."""


@runtime_checkable
class Pausable(Protocol):
    """An engine that can stop and change its weights. If a method raises, the engine must be restarted."""

    can_sleep: bool

    async def find_weights(self, source: str) -> tuple[str, int]:
        """The place to load from and `WeightsSpec.identity`, or a WeightsError. The engine is not touched."""

    async def abort_all(self) -> None:
        """Ends each sequence as it stands, with the finish reason "abort"."""

    async def pause(self) -> None:
        """Stops taking steps. Running sequences stay."""

    async def load_weights(self, place: str | None) -> None:
        """Only while paused. None is for the weights that it loaded last."""

    async def take_version(self, version: int) -> None:
        """Forgets all that the old weights computed. Running sequences will be computed again."""

    async def sleep(self, level: int) -> None:
        """Only while paused. Frees the weights' memory and the KV cache."""

    async def wake_weights(self) -> None: ...

    async def resume(self) -> None:
        """Takes steps again, and first brings back the KV cache if need be."""


class EngineModule(Protocol):
    """An engine's `launch` module. It raises UsageError for bad flags, and StartError for a bad model."""

    def footprint(self, spec: EngineSpec) -> Footprint: ...

    def open_engine(
        self, spec: EngineSpec, on_step: Callable[[], None]
    ) -> AbstractAsyncContextManager[Engine]: ...


def engine_module(engine: str) -> EngineModule:
    """Finds an engine by name. vLLM itself is imported only when one of the module's functions is called."""
    if engine == "vllm" and find_spec("vllm") is None:
        raise UsageError(
            "vLLM is not installed: install dpmesh with its [vllm] extra, or try the mesh with --engine sim"
        )
    return cast(EngineModule, import_module(f"dpmesh.replica._engines.{engine}.launch"))


def new_replica_id() -> str:
    host = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0])[-12:].strip("-")
    return f"{host or 'host'}-{secrets.token_hex(2)}"
