"""The `LLM` class, which does offline inference with vLLM's interface on several replicas."""

import os
import weakref
from collections.abc import Callable, Coroutine, Iterable, Mapping
from importlib import import_module
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, Self

from dpmesh._config.mesh import MeshConfig
from dpmesh._net.credentials import Tls
from dpmesh._routes import DEV_MODE_VARIABLE
from dpmesh.client._offline.bridge import shared_bridge
from dpmesh.client._offline.engine_args import to_flags
from dpmesh.client._offline.methods import PromptMethods
from dpmesh.client._offline.params import SamplingParams
from dpmesh.client._offline.session import Session
from dpmesh.client._orders.blocking import T, WeightsMethods
from dpmesh.client._orders.engines import Engines

# The methods of vLLM's class that this one lacks, by the reason.
_ABSENT = {
    "the model is in other processes, and no function is sent to them": "apply_model",
    "give the engine arguments to LLM(...) as keywords": "from_engine_args",
    "each replica has its own; see `dpctl status`, and a shim's /metrics": (
        "get_metrics get_world_size get_model_inspection"
    ),
    "it acts on every replica; start the mesh with `dpctl up`, and call the shim's route of this name": (
        "start_profile stop_profile reset_mm_cache"
    ),
    "use sleep()": "release_kv_cache_memory",
    "give update_weights() a folder, or start the mesh with `dpctl up` and let the trainer call the shim": (
        "init_weight_transfer_engine shutdown_weight_transfer_engine start_weight_update "
        "start_draft_weight_update finish_weight_update"
    ),
    "the mesh numbers the versions; update_weights() returns the new one, and each result has its own": (
        "update_weight_version get_weight_version"
    ),
}


class LLM(PromptMethods, WeightsMethods):
    """vLLM's class of this name, with a replica on each GPU. Any thread and any event loop may call it.

    It returns once the replicas have loaded. They stop on `close`, after `with`, when the object is dropped,
    and when this process ends in any way. Wrong arguments raise ValueError, and a failed load RuntimeError.

    `replicas` is by default as many as the GPUs hold. `gpus` names them as CUDA_VISIBLE_DEVICES does, and is
    by default those that have room. `engine="sim"` makes up its tokens and needs no GPU. `log_dir` keeps the
    engines' logs. `kv_share` gives each replica that many GiB of host memory for KV, which the others may
    pull. Any other keyword is one of vLLM's engine arguments.

    With `ray_address`, such as "auto", the replicas run on that Ray cluster, and it returns when the first
    has loaded. `ray_resources` adds to what Ray is asked for, on each node of a replica.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        replicas: int | None = None,
        gpus: str | int | Iterable[str | int] | None = None,
        engine: Literal["vllm", "sim"] = "vllm",
        log_dir: str | os.PathLike[str] | None = None,
        ray_address: str | None = None,
        ray_resources: Mapping[str, float] | None = None,
        **engine_args: Any,
    ) -> None:
        model = os.fspath(model)
        if gpus is not None:
            gpus = str(gpus) if isinstance(gpus, str | int) else ",".join(map(str, gpus))
        token = engine_args.pop("hf_token", None)  # a command line would show it to every user of the machine
        env = {"DPMESH_ADAPTER_PATHS": "1", DEV_MODE_VARIABLE: "1"}
        env |= {"HF_TOKEN": token} if isinstance(token, str) else {}
        if engine == "vllm":
            engine_args = {
                "trust_request_chat_template": True,
                "enable_prompt_tokens_details": True,
            } | engine_args
        given = {"model": model, "engine": engine, "replicas": replicas, "gpus": gpus, "log_dir": log_dir}
        ray = {"ray_address": ray_address, "ray_resources": ray_resources}
        config = MeshConfig.private(to_flags(engine_args), **given, **ray)
        self._begin(shared_bridge().run(Session.start(config, env)), model, engine_args, token)

    @classmethod
    def connect(
        cls,
        model: str = "",
        scheduler: str | None = None,
        *,
        token: str | None = None,
        tls: Tls | None = None,
    ) -> Self:
        """Uses a model on a running mesh, at batch priority, and leaves it running afterwards.

        `model` may be left out if the mesh serves only one. The rest are as for `dpmesh.connect`.
        """
        self = cls.__new__(cls)
        session = shared_bridge().run(Session.join(model, scheduler, token, tls))
        self._begin(session, session.served.model, {}, None)
        return self

    def _begin(self, session: Session, model: str, engine_args: Mapping[str, Any], hf_token: Any) -> None:
        self._open(session)
        self._hf_token, self._tokenizer = hf_token, None
        self.model_config: Any = session.served.config(
            model=model,
            tokenizer=engine_args.get("tokenizer") or model,
            revision=engine_args.get("revision"),
            code_revision=engine_args.get("code_revision"),
            tokenizer_revision=engine_args.get("tokenizer_revision") or engine_args.get("revision"),
            trust_remote_code=engine_args.get("trust_remote_code", False),
        )
        self.llm_engine = SimpleNamespace(model_config=self.model_config)  # where lm-eval looks for it
        self.supported_tasks = tuple(session.served.description.get("supported_tasks", ()))
        bridge = shared_bridge()
        self._finalizer = weakref.finalize(self, lambda: bridge.clean_up(session.close()))

    def _with_engines(self, work: Callable[[Engines], Coroutine[Any, Any, T]]) -> T:
        self._check_usable()
        client = self._session.client
        return shared_bridge().run(work(Engines(client, client._router, self._session.served.model)))

    def close(self) -> None:
        """Aborts the open calls, and returns when the GPUs are free."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LLM(model={self._session.served.model!r})"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            reasons = [f": {reason}" for reason, names in _ABSENT.items() if name in names.split()]
            raise AttributeError(f"dpmesh's LLM has no {name}{''.join(reasons)}", name=name, obj=self)

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without parameters uses: the defaults in the model's generation config."""
        return self._session.served.default_params()

    def get_tokenizer(self) -> Any:
        """Loads the model's Hugging Face tokenizer into this process, once."""
        if self._tokenizer is None:
            config = self.model_config
            self._tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(
                config.tokenizer,
                revision=config.tokenizer_revision,
                trust_remote_code=config.trust_remote_code,
                token=self._hf_token,
            )
        return self._tokenizer
