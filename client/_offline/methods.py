"""The methods of `LLM` that run prompts, with the signatures that they have in vLLM."""

import operator
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

from dpmesh.client._offline import forms, params, requests, results
from dpmesh.client._offline.requests import Json, Method, Prompt
from dpmesh.client._offline.run import PromptRun
from dpmesh.client._offline.session import Session


class PromptMethods:
    """The part of `LLM` that turns calls into requests. Each method has three forms."""

    def _open(self, session: Session) -> None:
        self._session = session
        self._pid = os.getpid()
        self._numbering = threading.Lock()
        self._prompts_so_far = 0
        self._enqueued: list[Prompt] = []

    def _generation(
        self,
        prompts: Any,
        sampling_params: Any = None,
        *,
        use_tqdm: Any = True,
        lora_request: Any = None,
        priority: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> PromptRun[results.RequestOutput]:
        """Continues one prompt or many: text, token ids, or dicts with `prompt` or `prompt_token_ids`.

        A prompt that fails has `error` set in its result. MeshError is raised only if every prompt fails.
        """
        common = _common(tokenization_kwargs, mm_processor_kwargs=mm_processor_kwargs)
        each = requests.text_prompts(prompts)
        return self._plan("generate", each, common, use_tqdm, sampling_params, lora_request, priority)

    def _conversation(
        self,
        messages: Any,
        sampling_params: Any = None,
        use_tqdm: Any = True,
        lora_request: Any = None,
        priority: Any = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> PromptRun[results.RequestOutput]:
        """Answers one conversation or many, each a list of messages. Errors are as for `generate`."""
        common = _common(
            tokenization_kwargs,
            chat_template=chat_template,
            chat_template_content_format=chat_template_content_format,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        each = requests.conversations(messages)
        return self._plan("generate", each, common, use_tqdm, sampling_params, lora_request, priority)

    def _searching(
        self,
        prompts: Any,
        params: Any,
        lora_request: Any = None,
        use_tqdm: Any = False,
        concurrency_limit: int | None = None,
        priority: Any = None,
    ) -> PromptRun[results.BeamSearchOutput]:
        """Finds the likeliest continuations of each prompt. Prompts and errors are as for `generate`."""
        if concurrency_limit is not None and concurrency_limit < 1:
            raise ValueError(f"concurrency_limit must be at least 1, not {concurrency_limit}")
        each = requests.text_prompts(prompts)
        run = self._plan("beam_search", each, {}, use_tqdm, params, lora_request, priority)
        run.at_once = concurrency_limit
        return run

    def _embedding(
        self,
        prompts: Any,
        *,
        use_tqdm: Any = True,
        pooling_params: Any = None,
        lora_request: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> PromptRun[results.EmbeddingRequestOutput]:
        """Embeds one prompt or many. Prompts and errors are as for `generate`."""
        each, common = requests.text_prompts(prompts), _common(tokenization_kwargs, method="embed")
        return self._plan("embed", each, common, use_tqdm, pooling_params, lora_request)

    def _classifying(
        self,
        prompts: Any,
        *,
        pooling_params: Any = None,
        use_tqdm: Any = True,
        lora_request: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> PromptRun[results.ClassificationRequestOutput]:
        """Gives the probability of each class for each prompt. Prompts and errors are as for `generate`."""
        each, common = requests.text_prompts(prompts), _common(tokenization_kwargs, method="classify")
        return self._plan("classify", each, common, use_tqdm, pooling_params, lora_request)

    def _encoding(
        self,
        prompts: Any,
        pooling_params: Any = None,
        *,
        use_tqdm: Any = True,
        lora_request: Any = None,
        pooling_task: str | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> PromptRun[results.PoolingRequestOutput]:
        """Runs any pooling task, such as "token_embed". Prompts and errors are as for `generate`."""
        common = _common(tokenization_kwargs, method="encode", pooling_task=pooling_task)
        each = requests.text_prompts(prompts)
        return self._plan("encode", each, common, use_tqdm, pooling_params, lora_request)

    def _scoring(
        self,
        data_1: Any,
        data_2: Any,
        /,
        *,
        use_tqdm: Any = True,
        pooling_params: Any = None,
        lora_request: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
    ) -> PromptRun[results.ScoringRequestOutput]:
        """Scores one query with each document, or queries and documents in pairs."""
        template = {
            "chat_template": chat_template,
            "chat_template_content_format": chat_template_content_format,
        }
        each, common = (
            requests.pairs(data_1, data_2),
            _common(tokenization_kwargs, method="score", **template),
        )
        return self._plan("score", each, common, use_tqdm, pooling_params, lora_request)

    def enqueue(
        self,
        prompts: Any,
        sampling_params: Any = None,
        lora_request: Any = None,
        priority: Any = None,
        use_tqdm: Any = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Keeps `generate`'s prompts for `wait_for_completion` to run, and returns their ids."""
        options = {"tokenization_kwargs": tokenization_kwargs, "mm_processor_kwargs": mm_processor_kwargs}
        return self._keep(
            self._generation(
                prompts, sampling_params, lora_request=lora_request, priority=priority, **options
            )
        )

    def _keep(self, run: PromptRun[Any]) -> list[str]:
        with self._numbering:
            self._enqueued += run.prompts
        return [prompt.request_id for prompt in run.prompts]

    def _completion(
        self, output_type: Any = None, *, use_tqdm: Any = True
    ) -> PromptRun[results.RequestOutput]:
        """Runs the prompts that were enqueued. As in vLLM, `output_type` only serves type checkers."""
        self._check_usable()
        with self._numbering:
            prompts, self._enqueued = self._enqueued, []
        return PromptRun(self._session, prompts, use_tqdm)

    def _check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "this LLM belongs to the parent process; make the calls there, from any thread"
            )
        self._session.check_open()

    def _plan(
        self,
        method: Method,
        each: list[Json],
        common: Json,
        use_tqdm: Any,
        given_params: Any,
        lora_request: Any,
        priority: Any = None,
    ) -> PromptRun[Any]:
        """Each of the last three is one value for all prompts, or a list with a value for each."""
        self._check_usable()
        served, count = self._session.served, len(each)
        all_params = requests.for_each("params", given_params, count)
        loras = requests.for_each("lora_request", lora_request, count)
        ranks = requests.for_each("priority", priority, count)
        writers: dict[str, Callable[[Any], Json]] = {
            "generate": lambda one: params.sampling_fields(one or served.default_params()),
            "beam_search": params.beam_search_fields,
        }
        write, distinct = writers.get(method, params.pooling_fields), {id(one): one for one in all_params}
        shared = {key: common | write(one) for key, one in distinct.items()}
        with self._numbering:
            names, first = served.names_for(loras), self._prompts_so_far
            self._prompts_so_far += count
        prompts = []
        for index, (fields, rank) in enumerate(zip(each, ranks, strict=True)):
            fields |= {"model": names[index]} | ({"priority": operator.index(rank)} if rank else {})
            prompts.append(
                Prompt(method, str(first + index), fields, shared[id(all_params[index])], loras[index])
            )
        return PromptRun(self._session, prompts, use_tqdm)

    generate, generate_async, generate_iter = forms.all_three(_generation)
    chat, chat_async, chat_iter = forms.all_three(_conversation)
    beam_search, beam_search_async, beam_search_iter = forms.all_three(_searching)
    embed, embed_async, embed_iter = forms.all_three(_embedding)
    classify, classify_async, classify_iter = forms.all_three(_classifying)
    encode, encode_async, encode_iter = forms.all_three(_encoding)
    score, score_async, score_iter = forms.all_three(_scoring)
    enqueue_chat = forms.enqueuing(_conversation, _keep)
    wait_for_completion = forms.blocking(_completion)


def _common(tokenization_kwargs: Mapping[str, Any] | None, **fields: Any) -> Json:
    fields["tokenization_kwargs"] = requests.tokenization(tokenization_kwargs)
    if fields.get("chat_template_content_format") == "auto":
        del fields["chat_template_content_format"]
    return {name: params.plain(value) for name, value in fields.items() if value is not None}
