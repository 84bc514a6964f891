"""Works out all that the scheduler learns of a prompt: its size, and hashes of its prefixes."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any, TypeGuard

from dpmesh import _requests
from dpmesh._errors import invalid
from dpmesh._limits import MAX_PREFIX_HASHES
from dpmesh._routes import HttpRoute, RouteKind
from dpmesh.v1.inference_pb2 import GenerateRequest
from dpmesh.v1.lease_pb2 import Demand

_SHORTEST_PIECE_BYTES = 256
_PIECES_PER_DOUBLING = 64  # pieces grow along the prompt, so that a long one costs few more hashes
_FIRST_CUTS = [_SHORTEST_PIECE_BYTES * n for n in range(1, 2 * _PIECES_PER_DOUBLING)]
_CUTS = sorted({cut << doubling for cut in _FIRST_CUTS for doubling in range(16)})
_TURN_MARKUP = bytes(8)  # stands for a chat template's tokens around a message
_PREAMBLE_FIELDS = ("tools", "system", "instructions")  # templates put these first
_OUTPUT_LIMIT_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_MEDIA_FIELDS = {"image_url", "audio_url", "video_url", "input_audio", "image_embeds", "audio_embeds"}
_MEDIA_FIELDS |= {"file_data", "source"}  # of the Responses and Messages APIs


class _Prefix:
    """Cuts a prompt at the end of each part, and at offsets that are the same for every prompt."""

    def __init__(self, demand: Demand, model: str, salt: object) -> None:
        self._demand = demand
        self._digest = sha256(repr((model, salt)).encode())
        self._size = 0

    def add(self, part: bytes, media: Iterable[bytes] = ()) -> None:
        """Adds the next part of the prompt. Media changes the hashes, and not the size."""
        for item in media:
            self._digest.update(item)
        demand, digest, view, start = self._demand, self._digest, memoryview(part), self._size
        self._size += len(part)
        demand.prompt_tokens = _requests.estimate_tokens(self._size)
        if not part:
            return
        # The loop is kept bare: at 100 kB, all else in it would cost more than the hashing.
        cuts = _CUTS[bisect_right(_CUTS, start) : bisect_left(_CUTS, self._size)]
        ends = [*cuts, self._size][: MAX_PREFIX_HASHES - len(demand.prefix_hashes)]
        digests, at = [], 0
        for end in ends:
            digest.update(view[at : (at := end - start)])
            digests.append(digest.digest())
        demand.prefix_hashes.extend(array("Q", b"".join(digests))[::4])
        demand.prefix_ends.extend(map(_requests.estimate_tokens, ends))

    def add_turn(self, turn: object) -> None:
        texts: list[bytes] = []
        media: list[bytes] = []
        _add_texts(turn, texts, media)
        self.add(b"".join(texts) + _TURN_MARKUP, media)


def _add_texts(value: object, texts: list[bytes], media: list[bytes]) -> None:
    if isinstance(value, str):
        texts.append(value.encode())
    elif isinstance(value, list):
        for item in value:
            _add_texts(item, texts, media)
    elif isinstance(value, dict):
        for key in sorted(value, reverse=True):  # whatever order a client writes them in, role before content
            _add_texts(value[key], media if key in _MEDIA_FIELDS else texts, media)


def _is_token_ids(prompt: object) -> TypeGuard[list[int]]:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], int)


def _prompt_bytes(prompt: object) -> bytes:
    """A token id takes as many bytes as a token of text is assumed to."""
    if isinstance(prompt, str):
        return prompt.encode()
    if not _is_token_ids(prompt):
        texts: list[bytes] = []
        _add_texts(prompt, texts, [])
        return b"".join(texts)
    try:
        return array("I", prompt).tobytes()
    except (TypeError, OverflowError):
        return b""  # the engine refuses it in its own words


def demand_of_generate(request: GenerateRequest) -> Demand:
    demand = _requests.generate_demand(request)
    prefix = _Prefix(demand, request.model, None)
    for message in request.chat.messages:
        prefix.add_turn([message.role, message.content])
    prefix.add(request.text.encode() or array("I", request.token_ids.ids).tobytes())
    return demand


def demand_of_http(route: HttpRoute, fields: Mapping[str, Any]) -> tuple[str, Demand]:
    """Returns the model that the body's fields name, and the request's demand."""
    model = fields.get("model")
    if not isinstance(model, str | None):
        raise invalid("model must be a string")
    try:
        model = (model or "").encode().decode()
        demand = _of_fields(route, model, fields)
    except UnicodeEncodeError:
        raise invalid("the text holds a lone surrogate, which is not a character") from None
    return model, demand if route.kind is RouteKind.ENGINE else Demand(sequences=0)


def _of_fields(route: HttpRoute, model: str, fields: Mapping[str, Any]) -> Demand:
    limit = next(filter(None, map(_count, filter(None, map(fields.get, _OUTPUT_LIMIT_FIELDS)))), 0)
    demand = Demand(max_output_tokens=min(limit, 2**31) if route.generates else 1)
    prefix = _Prefix(demand, model, fields.get("cache_salt"))
    # With two of these, such as a query and its documents, each sequence takes a prompt from both.
    sides = [_as_list(given) for name in route.prompts if (given := fields.get(name))]
    width = max(map(len, sides), default=1)
    demand.sequences = _requests.check_sequences(width * (_count(fields.get("n")) or 1))
    turns = list(map(fields.get, _PREAMBLE_FIELDS))
    for name in route.turns:
        turns += _as_list(fields.get(name))
    for turn in filter(None, turns):
        prefix.add_turn(turn)
    other_bytes = 0
    for first, *others in sides:
        prefix.add(part := _prompt_bytes(first))
        other_bytes += sum(map(len, map(_prompt_bytes, others))) if others else (width - 1) * len(part)
    if other_bytes:
        demand.prompt_tokens = min(demand.prompt_tokens + _requests.estimate_tokens(other_bytes), 2**31)
    return demand


def _as_list(given: object) -> list[Any]:
    return given if isinstance(given, list) and not _is_token_ids(given) else [given]


def _count(value: object) -> int:
    """A value of the wrong kind counts as unset, and the engine refuses it in its own words."""
    return value if type(value) is int and value > 0 else 0
