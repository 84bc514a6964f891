"""Says how the columns of a row become a request: which is the prompt, which are settings, and which data."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from string import Formatter
from typing import Any

from dpmesh._bodies import to_json
from dpmesh._errors import UsageError

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TEXT_SETTINGS = {"cache_salt", "chat_template", "model", "request_id", "session_id", "suffix", "user"}
# The fields of vLLM's chat and completion requests, apart from the prompt and those of streaming.
SETTINGS = TEXT_SETTINGS | {
    *(
        "add_generation_prompt",
        "add_special_tokens",
        "allowed_token_ids",
        "bad_words",
        "chat_template_kwargs",
    ),
    *("continue_final_message", "documents", "ec_transfer_params", "echo", "frequency_penalty", "ignore_eos"),
    *(
        "include_reasoning",
        "include_stop_str_in_output",
        "kv_transfer_params",
        "length_penalty",
        "logit_bias",
    ),
    *("logprob_token_ids", "logprobs", "max_completion_tokens", "max_tokens", "media_io_kwargs", "min_p"),
    *("min_tokens", "mm_payload", "mm_processor_kwargs", "n", "parallel_tool_calls", "presence_penalty"),
    *("priority", "prompt_embeds", "prompt_logprobs", "reasoning_effort", "repetition_detection"),
    *("repetition_penalty", "response_format", "return_mm_kwargs", "return_prompt_text", "return_token_ids"),
    *("return_token_offsets", "return_tokens_as_token_ids", "return_weight_versions", "seed", "stop"),
    *(
        "routed_experts_prompt_start",
        "skip_special_tokens",
        "spaces_between_special_tokens",
        "stop_token_ids",
    ),
    *("structured_outputs", "temperature", "thinking_token_budget", "tool_choice", "tools", "top_k", "top_p"),
    *("top_logprobs", "truncate_prompt_tokens", "truncation_side", "use_beam_search", "vllm_xargs"),
    "watermarking",
}
_BRACES = "--prompt-template takes {column}; for a brace itself, write {{ or }}"


class NoPromptError(ValueError):
    """A row lacks the columns that its prompt should come from."""


@dataclass(frozen=True)
class Recipe:
    """What the command line says about every row."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # fields for the rows that do not set them
    override_model: str | None = None
    prompt_column: str | None = None
    prompt_template: str | None = None
    chat: bool = False
    system: str | None = None
    setting_columns: list[str] | None = None

    @cached_property
    def _pieces(self) -> list[tuple[str, str | None]]:
        """The template, as texts that are each followed by a column or by nothing."""
        try:
            pieces = list(Formatter().parse(self.prompt_template or ""))
        except ValueError:
            raise UsageError(_BRACES) from None
        names = [name for _, name, *_ in pieces if name is not None]
        if any(spec or conversion for *_, spec, conversion in pieces) or not all(names):
            raise UsageError(_BRACES)
        if self.prompt_template and not names:
            raise UsageError("--prompt-template names no column; write one in braces, such as {question}")
        return [(text, name) for text, name, *_ in pieces]

    @cached_property
    def named_columns(self) -> list[str]:
        """Those that the flags take the prompt from. With none, it is under `prompt` or `messages`."""
        return [self.prompt_column] if self.prompt_column else [name for _, name in self._pieces if name]

    @cached_property
    def settings(self) -> frozenset[str]:
        """The columns that go into a request. A file that needs flags was not written for the API."""
        if self.setting_columns is not None:
            return frozenset(self.setting_columns)
        return frozenset(() if self.named_columns else SETTINGS)

    def respelt(self, header: Sequence[str]) -> list[str]:
        """A table's names, with those that mean something spelt as expected: "Max Tokens" is max_tokens."""
        expected = self.named_columns or ("prompt", "messages", "method", "url", "body")
        names = [name if name in expected else name.strip() for name in header]
        known = {_plain(key): key for key in ("custom_id", *self.settings, *expected) if key not in names}
        return [name if name in expected else known.get(_plain(name), name) for name in names]

    def request(self, columns: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """The route and the body for a plain row. Raises ValueError."""
        name, prompt = self._prompt(columns)
        body = {key: value for key, value in columns.items() if key in self.settings}
        if isinstance(prompt, str) and (self.chat or self.system):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            if self.system and prompt[0].get("role") not in ("system", "developer"):
                prompt = [{"role": "system", "content": self.system}, *prompt]
            return CHAT, {"messages": prompt, **body}
        if name == "messages" or self.chat or self.system:
            raise ValueError(
                f'{name!r} must be a conversation, such as [{{"role": "user", "content": "Hi"}}]'
            )
        if not isinstance(prompt, str | list):
            raise ValueError(f"{name!r} must be text, token ids or a conversation")
        return COMPLETIONS, {"prompt": prompt, **body}

    def _prompt(self, columns: Mapping[str, Any]) -> tuple[str, Any]:
        if missing := [name for name in self.named_columns if name not in columns]:
            raise NoPromptError(f"the row has no {missing[0]!r}; it has {_some(columns)}")
        if empty := [name for name in self.named_columns if columns[name] is None]:
            raise ValueError(f"{empty[0]!r} is empty")
        if self.prompt_template:
            return "", "".join(
                text + (_as_text(columns[name]) if name else "") for text, name in self._pieces
            )
        given = self.named_columns or [
            name for name in ("messages", "prompt") if columns.get(name) is not None
        ]
        if not given and "prompt" in columns:
            raise ValueError("'prompt' is empty")
        if len(given) != 1:
            raise NoPromptError(
                f"a row needs exactly one of 'body', 'prompt' and 'messages'; it has {_some(columns)}. "
                "Choose the prompt with --prompt-column or --prompt-template"
            )
        return given[0], columns[given[0]]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value).decode()


def _some(columns: Mapping[str, Any]) -> str:
    return ", ".join([repr(key[:40]) for key, value in columns.items() if value is not None][:8]) or "none"
