"""The `LLM` class, which does offline inference with vLLM's interface on several replicas."""

import os
import weakref
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any, Literal, Self

from dpmesh._config.mesh import MeshConfig
from dpmesh._net.credentials import Tls
from dpmesh.client._offline import forms, requests
from dpmesh.client._offline.bridge import shared_bridge
from dpmesh.client._offline.engine_args import to_flags
from dpmesh.client._offline.params import SamplingParams, model_defaults
from dpmesh.client._offline.results import EmbeddingRequestOutput, RequestOutput
from dpmesh.client._offline.run import PromptRun
from dpmesh.client._offline.session import Session


class LLM:
    """vLLM's class of this name, with a replica on each GPU. Any thread and any event loop may call it.

    It returns once the replicas have loaded. They stop on `close`, after `with`, when the object is dropped,
    and when this process ends in any way. Wrong arguments raise ValueError, and a failed load RuntimeError.

    `replicas` is by default as many as the GPUs hold. `gpus` names them as CUDA_VISIBLE_DEVICES does, and is
    by default those that have room. `engine="sim"` makes up its tokens and needs no GPU. `log_dir` keeps the
    engines' logs. Any other keyword is one of vLLM's engine arguments.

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
        env = {"DPMESH_ADAPTER_PATHS": "1"} | ({"HF_TOKEN": token} if isinstance(token, str) else {})
        if engine == "vllm":
            engine_args = {
                "trust_request_chat_template": True,
                "enable_prompt_tokens_details": True,
            } | engine_args
        given = {"model": model, "engine": engine, "replicas": replicas, "gpus": gpus, "log_dir": log_dir}
        ray = {"ray_address": ray_address, "ray_resources": ray_resources}
        config = MeshConfig.private(to_flags(engine_args), **given, **ray)
        self._begin(shared_bridge().run(Session.start(config, env)))
        self._tokenizer_args = {
            "pretrained_model_name_or_path": engine_args.get("tokenizer") or model,
            "revision": engine_args.get("tokenizer_revision") or engine_args.get("revision"),
            "trust_remote_code": engine_args.get("trust_remote_code", False),
            "token": token,
        }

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
        self._begin(shared_bridge().run(Session.join(model, scheduler, token, tls)))
        self._tokenizer_args = {"pretrained_model_name_or_path": self._session.served.model}
        return self

    def _begin(self, session: Session) -> None:
        self._session = session
        self._pid = os.getpid()
        self._token_texts: dict[int, str | None] = {}
        bridge = shared_bridge()
        self._finalizer = weakref.finalize(self, lambda: bridge.clean_up(session.close()))

    def close(self) -> None:
        """Aborts the open calls, and returns when the GPUs are free."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LLM(model={self._session.served.model!r})"

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without parameters uses. Its fields that are None take the model's defaults."""
        return model_defaults()

    def get_tokenizer(self) -> Any:
        """Loads the model's Hugging Face tokenizer into this process."""
        return import_module("transformers").AutoTokenizer.from_pretrained(**self._tokenizer_args)

    def _generation(
        self,
        prompts: Any,
        sampling_params: Any = None,
        *,
        use_tqdm: Any = True,
        lora_request: Any = None,
        priority: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> PromptRun[RequestOutput]:
        """Continues one prompt or many: text, token ids, or dicts with `prompt` or `prompt_token_ids`.

        A prompt that fails has `error` set in its result. MeshError is raised only if every prompt fails.
        """
        each, common = requests.text_prompts(prompts, "prompt"), requests.tokenization(tokenization_kwargs)
        return self._job(
            requests.COMPLETIONS, each, common, use_tqdm, sampling_params, lora_request, priority
        )

    def _conversation(
        self,
        messages: Any,
        sampling_params: Any = None,
        use_tqdm: Any = True,
        lora_request: Any = None,
        *,
        priority: Any = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> PromptRun[RequestOutput]:
        """Answers one conversation or many, each a list of messages. Errors are as for `generate`."""
        if chat_template_content_format != "auto":
            raise ValueError("give chat_template_content_format to LLM(...), not to each call")
        # Offline, tools only shape the prompt. The route's own field would also parse the answer.
        template_kwargs = {**(chat_template_kwargs or {}), **({"tools": tools} if tools else {})}
        common = requests.tokenization(tokenization_kwargs) | {
            "chat_template": chat_template,
            "chat_template_kwargs": template_kwargs or None,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "mm_processor_kwargs": mm_processor_kwargs,
            "return_prompt_text": True,
        }
        each = requests.conversations(messages)
        return self._job(requests.CHAT, each, common, use_tqdm, sampling_params, lora_request, priority)

    def _embedding(
        self,
        prompts: Any,
        *,
        use_tqdm: Any = True,
        pooling_params: Any = None,
        lora_request: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> PromptRun[EmbeddingRequestOutput]:
        """Embeds one prompt or many. Prompts and errors are as for `generate`."""
        each, common = requests.text_prompts(prompts, "input"), requests.tokenization(tokenization_kwargs)
        return self._job(requests.EMBEDDINGS, each, common, use_tqdm, pooling_params, lora_request)

    def _job(
        self, path: str, each: list[requests.Json], common: requests.Json, use_tqdm: Any, *per_prompt: Any
    ) -> PromptRun[Any]:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "this LLM belongs to the parent process; make the calls there, from any thread"
            )
        self._session.check_open()
        prompts = requests.build(path, each, self._session.served, common, *per_prompt)
        return PromptRun(self._session, path, prompts, bool(use_tqdm), self._token_texts)

    generate = forms.blocking(_generation)
    generate_async = forms.awaitable(_generation)
    generate_iter = forms.as_finished(_generation)
    chat = forms.blocking(_conversation)
    chat_async = forms.awaitable(_conversation)
    chat_iter = forms.as_finished(_conversation)
    embed = forms.blocking(_embedding)
    embed_async = forms.awaitable(_embedding)
    embed_iter = forms.as_finished(_embedding)
