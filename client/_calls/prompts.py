"""Reduces a prompt's JSON to what reaches the model, so that every spelling of it gives the same pieces."""

import json
from array import array
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

from dpmesh._routes import MESSAGES, HttpRoute
from dpmesh.client._calls.media import MEDIA_FIELDS, Media, media_of

Pieces = list[bytes | Media]

_TURN_MARKUP = bytes(8)  # stands for a chat template's tokens around a message
_BILLING_LINE = "x-anthropic-billing-header"  # Claude Code's, which differs in each request
_UNRENDERED = frozenset(
    ("type", "id", "status", "cache_control", "annotations", "citations", "signature", "logprobs")
)
_as_json = json.JSONEncoder(ensure_ascii=False, sort_keys=True, check_circular=False).encode


def is_token_ids(prompt: object) -> TypeGuard[list[int]]:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], int)


def as_list(given: object) -> list[Any]:
    """The prompts or the turns of a field that may hold one or several."""
    return given if isinstance(given, list) and not is_token_ids(given) else [given]


def prompt_pieces(prompt: object) -> Pieces:
    """A token id takes as many bytes as a token of text is assumed to."""
    if not is_token_ids(prompt):
        return _pieces(prompt, [])
    try:
        return [array("I", prompt).tobytes()]
    except (TypeError, OverflowError):
        return []  # the engine refuses it in its own words


def turn_pieces(turn: object) -> Pieces:
    if type(turn) is dict and len(turn) == 2:  # most turns, which need no walk
        role, content = turn.get("role"), turn.get("content")
        if type(role) is str and type(content) is str:
            return [role.encode(), content.encode(), _TURN_MARKUP]
    return [*_pieces({"role": "user", "content": turn} if isinstance(turn, str) else turn, []), _TURN_MARKUP]


def conversation(route: HttpRoute, fields: Mapping[str, Any]) -> Iterator[Pieces]:
    """Each turn, after the tools and the system prompt, which templates put first."""
    if tools := fields.get("tools"):
        yield [_as_json(list(map(_tool, as_list(tools)))).encode(), _TURN_MARKUP]
    if system := fields.get("system") or fields.get("instructions"):
        # vLLM leaves a billing line in a plain string here.
        yield from _system_turn(system) if isinstance(system, list) else [_system_text(system)]
    for name in route.turns:
        for turn in filter(None, as_list(fields.get(name))):
            if route is MESSAGES and isinstance(turn, dict) and turn.get("role") == "system":
                yield from _system_turn(turn.get("content"))
            else:
                yield turn_pieces(turn)


def _system_turn(content: object) -> Iterator[Pieces]:
    """As vLLM reads Anthropic's system blocks: end to end, and without the billing line."""
    texts = (block.get("text") if isinstance(block, dict) else block for block in as_list(content))
    if kept := "".join(t for t in texts if isinstance(t, str) and not t.startswith(_BILLING_LINE)):
        yield _system_text(kept)


def _system_text(text: object) -> Pieces:
    return turn_pieces({"role": "system", "content": text})


def _tool(tool: object) -> object:
    """What OpenAI's two APIs and Anthropic's all say of a tool."""
    if not isinstance(tool, dict):
        return tool
    if isinstance(tool.get("function"), dict):
        return _tool(tool["function"])
    return [tool.get("name"), tool.get("description"), tool.get("parameters") or tool.get("input_schema")]


def _pieces(value: object, found: Pieces) -> Pieces:
    if isinstance(value, str):
        found.append(value.encode())
    elif isinstance(value, list):
        follows_text = False
        for item in value:
            is_text = isinstance(item, str) or (isinstance(item, dict) and "text" in item)
            if is_text and follows_text:
                found.append(b"\n")  # as vLLM joins a message's parts
            follows_text = is_text
            _pieces(item, found)
    elif isinstance(value, dict):
        if value.get("type") == "image" and "source" in value:  # Anthropic's spelling
            value = {"image_url": value["source"]}
        for key in sorted(value, reverse=True):  # whatever order a client writes them in, role before content
            if not (item := value[key]) or key in _UNRENDERED:
                continue
            if key in MEDIA_FIELDS:
                found.append(media_of(key, item))
            elif key == "input" and isinstance(item, dict):  # a tool's arguments, whose keys may be anything
                found.append(_as_json(item).encode())
            else:
                _pieces(item, found)
    return found
