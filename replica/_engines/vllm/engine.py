"""Puts vLLM's AsyncLLMEngine and its OpenAI app behind the Engine contract."""

import asyncio
import json
import os
import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from types import SimpleNamespace
from typing import Any

from huggingface_hub.constants import HF_HUB_CACHE
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware
from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.engine.async_llm_engine import AsyncLLMEngine
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.logger import configure_logging_from_args
from vllm.usage.usage_lib import UsageContext
from vllm.utils.torch_utils import startup_omp_num_threads

from dpmesh._errors import MeshError
from dpmesh._process.shared_memory import naming_memory
from dpmesh._routes import RESPONSES, ROUTES
from dpmesh.replica._engines.engine import EngineSpec, HttpReply, LoadedAdapter, Work
from dpmesh.replica._engines.fingerprint import cached_commit, fingerprint, identity
from dpmesh.replica._engines.holdings import Extent
from dpmesh.replica._engines.scratch import scratch_folder
from dpmesh.replica._engines.vllm import adapters, asgi, compat, extending, flags, neighbours, typed
from dpmesh.replica._engines.vllm.continuing.trial import find_continuation
from dpmesh.replica._engines.vllm.kv import sharing
from dpmesh.replica._engines.vllm.kv.cache import CoreCache
from dpmesh.replica._engines.vllm.offline.routes import add_routes
from dpmesh.replica._engines.vllm.pausing import VllmPausing
from dpmesh.replica._engines.vllm.progress import StepListener
from dpmesh.replica._engines.vllm.proxy import EngineProxy
from dpmesh.replica._engines.vllm.silence import Silence, compile_caches
from dpmesh.v1.error_pb2 import REPLICA_LOST
from dpmesh.v1.fleet_pb2 import Capacity, Load
from dpmesh.v1.inference_pb2 import GenerateRequest, GenerateResponse
from dpmesh.v1.replica_pb2 import HttpRequest

_DEATH_CHECK_INTERVAL_S = 0.1  # vLLM has a flag for it, and no event
_MEDIA = re.compile(r'"\w*(image|audio|video|file|source|embeds|features|uuid)\w*":')  # as a key in JSON
# The engine takes no step while it carries these out.
_SLOW_ORDERS = ("/start_profile", "/stop_profile", "/collective_rpc", "/init_weight_transfer_engine")


class VllmEngine(VllmPausing):
    """The default `Engine`. Making one loads the model, and `serving` starts its app."""

    def __init__(self, spec: EngineSpec, on_step: Callable[[], None]) -> None:
        """Blocks until the model is loaded."""
        self._args = args = flags.parse(spec)
        vars(args).setdefault("seed", secrets.randbits(31))  # vLLM's default, 0, makes replicas sample alike
        configure_logging_from_args(args)
        compat.load_parser_plugins(args)
        flags.check_experts(args)
        engine_args = AsyncEngineArgs.from_cli_args(args)
        compat.cli_args.propagate_flash_late_interaction(args, engine_args)
        self._ports = ExitStack()
        self._listeners: list[StepListener] = []

        def after_step() -> None:
            self._proxy.report_first_tokens()
            on_step()

        def listener(_config: Any, _engine_index: int) -> StepListener:
            self._listeners.append(StepListener(after_step, is_extended))
            return self._listeners[-1]

        with ExitStack() as loading:
            if spec.kv_share_gib:
                engine_args.kv_transfer_config = sharing.connector(
                    spec, loading.enter_context(naming_memory())
                )
            config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
            neighbours.take_own_ports(config, self._ports)
            is_extended, self._resumes = extending.extend(config)
            kv_address = sharing.add_peers(config, spec.kv_host, is_extended) if spec.kv_share_gib else ""
            loading.enter_context(neighbours.sharing_cores(startup_omp_num_threads))
            self._llm = AsyncLLMEngine.from_vllm_config(
                config,
                usage_context=UsageContext.OPENAI_API_SERVER,
                stat_loggers=[listener],
                enable_log_requests=engine_args.enable_log_requests,
                aggregate_engine_logging=engine_args.aggregate_engine_logging,
                disable_log_stats=engine_args.disable_log_stats,
            )
        self.weights = _weights(config, args.chat_template)
        self._silence, self._looking = Silence(compile_caches(os.environ)), ThreadPoolExecutor(1)
        self._orders = 0  # of _SLOW_ORDERS, under way
        self._cache = CoreCache(self._llm, self.weights, is_extended=is_extended, kv_address=kv_address)
        self._proxy = EngineProxy(self._llm, self._cache)
        self._has_middleware = bool(args.middleware or envs.VLLM_DEBUG_LOG_API_SERVER_RESPONSE)
        self._spec_version = asgi.spec_version_for(has_middleware=self._has_middleware)
        self._reads_ahead = self._has_middleware or bool(getattr(args, "sse_keep_alive_interval", 0))
        self._names: list[str] = []
        self.adapters: Mapping[str, int] = {}
        self.capacity = _capacity(self._llm.vllm_config, len(self._listeners))

    @property
    def models(self) -> Sequence[str]:
        return [*self._names, *self.adapters]

    @property
    def follows_cache(self) -> bool:
        return self._cache.is_followed

    def take_holdings(self) -> Mapping[int, Extent]:
        return self._cache.take_holdings()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        llm = self._llm
        try:
            await llm.reset_mm_cache()
            await self._cache.open(self.capacity, len(self._listeners))
            tasks = await llm.get_supported_tasks()
            self._app = app = build_app(self._args, tasks, llm.model_config)
            trusted = os.environ.get("FORWARDED_ALLOW_IPS", "127.0.0.1")  # uvicorn's own default
            self._behind_proxy = ProxyHeadersMiddleware(app, trusted)
            # Each request is matched against the routes in turn, twice, and most of them are never called.
            busiest = [route.path for route in ROUTES.values() if route.operation]
            app.routes.sort(key=lambda route: getattr(route, "path", None) not in busiest)
            await init_app_state(self._proxy, app.state, self._args, tasks)
            app.state.server = SimpleNamespace()  # vLLM's handler for a dead engine sets should_exit on it
            served = app.state.openai_serving_models
            self._names = [path.name for path in served.base_model_paths]
            with scratch_folder() as scratch:
                self._library = adapters.Library(llm, served, self._proxy.adapter_versions, scratch)
                self.adapters = self._library.offered
                add_routes(app, self._library)
                async with app.router.lifespan_context(app):
                    await find_continuation(self, self._proxy, resumes=self._resumes)
                    self.capacity.continuation = self._proxy.continuation
                    yield
        finally:
            llm.shutdown(timeout=llm.vllm_config.shutdown_timeout)
            self._ports.close()

    def load(self) -> Load:
        cores = self._listeners
        # The front end knows of each request at once; the cores' stats can be a step behind.
        unfinished = self._llm.get_num_unfinished_requests()
        running = min(unfinished, sum(core.running for core in cores))
        kv_usage = sum(core.kv_usage for core in cores) / len(cores)
        return Load(
            queued_tokens=max(0, self._llm.get_num_queued_tokens() - sum(c.done_tokens for c in cores)),
            free_blocks=round(self.capacity.total_blocks * (1 - kv_usage)),
            running=running,
            waiting=unfinished - running,
            steps=sum(core.counters.steps for core in cores),
            busy_s=sum(core.counters.busy_s for core in cores),
            prefilled_tokens=sum(core.counters.prefilled_tokens for core in cores),
            decoded_tokens=sum(core.counters.decoded_tokens for core in cores),
            cached_tokens=sum(core.counters.cached_tokens for core in cores),
        )

    def generate(self, request: GenerateRequest, work: Work) -> AsyncGenerator[GenerateResponse, None]:
        self._proxy.enter(work, joins_deltas=True)
        return typed.generate(self._app.state, request, work)

    async def http(self, request: HttpRequest, work: Work, reply: HttpReply) -> None:
        # The Responses API numbers its events.
        self._proxy.enter(work, joins_deltas=not self._reads_ahead and request.path != RESPONSES.path)
        headers = {"x-request-id": work.request_id}
        if self._args.otlp_traces_endpoint:
            headers.update(work.trace_context)
        self._orders += (is_order := request.path in _SLOW_ORDERS)
        try:
            await asgi.call(
                self._behind_proxy, self._spec_version, request, headers, reply, self._check_alive
            )
        finally:
            self._orders -= is_order

    def can_check(self, request: HttpRequest) -> bool:
        """A middleware would count the request twice, and the store would keep it. Rendering media tells
        the front end's cache that the engine has it."""
        if self._has_middleware or (request.path == RESPONSES.path and envs.VLLM_ENABLE_RESPONSES_API_STORE):
            return False
        is_text_only = not self._llm.model_config.is_multimodal_model
        return is_text_only or not _MEDIA.search(json.dumps(json.loads(request.body)))

    async def load_adapter(self, name: str, source: str) -> LoadedAdapter:
        return await self._library.load(name, source)

    def _check_alive(self) -> None:
        """The app would report the death as a 500, or as an event followed by [DONE]."""
        if self._proxy.is_dying:
            raise MeshError(REPLICA_LOST, "the engine died")

    async def explain_silence(self) -> str:
        if self._orders:
            return "it is carrying out an order, such as saving a profile"
        return await asyncio.get_running_loop().run_in_executor(self._looking, self._silence.reason)

    async def wait_dead(self) -> str:
        while not self._proxy.is_dying:  # noqa: ASYNC110
            await asyncio.sleep(_DEATH_CHECK_INTERVAL_S)
        return "vLLM's engine core has stopped"


def _capacity(config: Any, cores: int) -> Capacity:
    scheduler, cache = config.scheduler_config, config.cache_config
    blocks = max(0, (cache.num_gpu_blocks or 0) - cores)  # each core keeps one block as padding
    # vLLM counts that block among its tokens, and may have rounded them down by one.
    tokens = cores * (cache.kv_cache_size_tokens + 1) if cache.kv_cache_size_tokens else 0
    return Capacity(
        max_num_seqs=cores * (scheduler.max_num_active_seqs or scheduler.max_num_seqs),
        max_num_batched_tokens=cores * scheduler.max_num_batched_tokens,
        total_blocks=blocks,
        kv_tokens=tokens * blocks // (blocks + cores),
        max_model_len=config.model_config.max_model_len,
        max_loras=config.lora_config.max_loras if config.lora_config else 0,
        async_scheduling=bool(scheduler.async_scheduling),
    )


def _weights(config: Any, chat_template: str | None) -> int:
    model = config.model_config
    sources = [(model.model, model.revision), (model.tokenizer, model.tokenizer_revision)]
    pinned = [
        (source, getattr(revision, "resolved", None) or cached_commit(source, revision, HF_HUB_CACHE))
        for source, revision in sources
    ]
    return fingerprint(
        [identity(*source) for source in dict.fromkeys(pinned)],
        model.model_weights,  # the address of weights that are streamed from an object store
        model.quantization,
        model.hf_overrides,
        config.load_config.load_format == "dummy",
        chat_template and identity(chat_template),
    )
