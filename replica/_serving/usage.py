"""Reads the token counts out of an HTTP answer, in whichever API's words it gives them."""

import json
from typing import Any

from dpmesh.v1.inference_pb2 import Usage

# Quotes within a JSON string are escaped, so no generated text can hold this.
MARK = b'"usage":{'
_LONGEST_USAGE_BYTES = 64 << 10
_DECODER = json.JSONDecoder()


def stated_usage(body: bytes, counted: Usage) -> Usage:
    """The last "usage" in `body`. Whatever that leaves out is as the engine `counted` it."""
    start = body.rindex(MARK) + len(MARK) - 1
    try:
        stated = _DECODER.raw_decode(body[start : start + _LONGEST_USAGE_BYTES].decode(errors="replace"))[0]
        return _usage(stated, counted)
    except (ValueError, TypeError, AttributeError):  # it is a field of the caller's, such as in a schema
        return counted


def _usage(stated: dict[str, Any], counted: Usage) -> Usage:
    details = stated.get("prompt_tokens_details") or stated.get("input_tokens_details") or {}
    prompt = stated.get("prompt_tokens", stated.get("input_tokens"))
    output = stated.get("completion_tokens", stated.get("output_tokens"))
    cached = details.get("cached_tokens", stated.get("cache_read_input_tokens"))
    if prompt is not None:  # Anthropic's input_tokens leaves out what the cache gave or took
        prompt += sum(stated.get(f"cache_{use}_input_tokens") or 0 for use in ("read", "creation"))
    return Usage(
        prompt_tokens=counted.prompt_tokens if prompt is None else prompt,
        completion_tokens=counted.completion_tokens if output is None else output,
        cached_tokens=counted.cached_tokens if cached is None else cached,
    )
