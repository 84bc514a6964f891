"""Works out all that the scheduler learns of a prompt: its size, and hashes of its prefixes."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from typing import Any

from dpmesh import _bodies, _requests
from dpmesh._errors import invalid
from dpmesh._limits import MAX_PREFIX_HASHES
from dpmesh.v1.inference_pb2 import GenerateRequest
from dpmesh.v1.lease_pb2 import Demand

_SHORTEST_PIECE_BYTES = 256
_PIECES_PER_DOUBLING = 64  # pieces grow along the prompt, so that a long one costs few more hashes
_FIRST_CUTS = [_SHORTEST_PIECE_BYTES * n for n in range(1, 2 * _PIECES_PER_DOUBLING)]
_CUTS = sorted({cut << doubling for cut in _FIRST_CUTS for doubling in range(16)})
_TURN_MARKUP = bytes(8)  # stands for a chat template's tokens around a message
_PREAMBLE_FIELDS = ("tools", "system", "instructions")  # templates put these first
_OUTPUT_LIMIT_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_PROMPT_LISTS = {"/v1/completions": "prompt", "/v1/embeddings": "input"}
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
        media: list[bytes] = []
        self.add(b"".join([*_texts(turn, media), _TURN_MARKUP]), media)


def _texts(value: object, media: list[bytes]) -> Iterator[bytes]:
    if isinstance(value, str):
        yield value.encode()
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, media)
    elif isinstance(value, dict):
        for key in sorted(value, reverse=True):  # whatever order a client writes them in, role before content
            if key in _MEDIA_FIELDS:
                media.extend(_texts(value[key], media))
            else:
                yield from _texts(value[key], media)


def _prompt_bytes(prompt: object) -> bytes:
    """A token id takes as many bytes as a token of text is assumed to."""
    if isinstance(prompt, str):
        return prompt.encode()
    try:
        return array("I", prompt).tobytes() if isinstance(prompt, list) else b"".join(_texts(prompt, []))
    except (TypeError, OverflowError):
        return b""  # the engine refuses it in its own words


def demand_of_generate(request: GenerateRequest) -> Demand:
    demand = _requests.generate_demand(request)
    prefix = _Prefix(demand, request.model, None)
    for message in request.chat.messages:
        prefix.add_turn([message.role, message.content])
    prefix.add(request.text.encode() or array("I", request.token_ids.ids).tobytes())
    return demand


def demand_of_http(path: str, body: bytes) -> tuple[str, Demand]:
    """Returns the model that the body names, and the request's demand."""
    fields = _bodies.parse(body)
    model = fields.get("model")
    if not isinstance(model, str | None):
        raise invalid("model must be a string")
    try:
        model = (model or "").encode().decode()
        demand = _of_fields(path, model, fields)
    except UnicodeEncodeError:
        raise invalid("the text holds a lone surrogate, which is not a character") from None
    return model, Demand(sequences=0) if path in _requests.TOKENIZER_ROUTES else demand


def _of_fields(path: str, model: str, fields: Mapping[str, Any]) -> Demand:
    limit = next(filter(None, (_count(fields.get(name)) for name in _OUTPUT_LIMIT_FIELDS)), 0)
    demand = Demand(max_output_tokens=1 if path == "/v1/embeddings" else min(limit, 2**31))
    prefix = _Prefix(demand, model, fields.get("cache_salt"))
    prompts = fields.get(_PROMPT_LISTS.get(path, ""))
    if not isinstance(prompts, list) or not prompts or isinstance(prompts[0], int):
        prompts = [prompts]
    demand.sequences = _requests.check_sequences(len(prompts) * (_count(fields.get("n")) or 1))
    turns = fields.get("messages") or (path not in _PROMPT_LISTS and fields.get("input"))
    for turn in (*map(fields.get, _PREAMBLE_FIELDS), *(turns if isinstance(turns, list) else [turns])):
        if turn:
            prefix.add_turn(turn)
    prefix.add(_prompt_bytes(prompts[0] or fields.get("prompt")))
    demand.prompt_tokens += _requests.estimate_tokens(sum(len(_prompt_bytes(p)) for p in prompts[1:]))
    return demand


def _count(value: object) -> int:
    """A value of the wrong kind counts as unset, and the engine refuses it in its own words."""
    return value if isinstance(value, int) and value > 0 else 0
