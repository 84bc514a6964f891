"""Works out all that the scheduler learns of a request: its size, its order, and hashes of its prefixes."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import Any

from dpmesh import _requests
from dpmesh._errors import invalid
from dpmesh._limits import MAX_PREFIX_HASHES
from dpmesh._routes import HttpRoute, RouteKind
from dpmesh.client._calls.media import Media, audio_tokens
from dpmesh.client._calls.prompts import Pieces, as_list, conversation, prompt_pieces, turn_pieces
from dpmesh.v1.inference_pb2 import GenerateRequest
from dpmesh.v1.lease_pb2 import Demand

# Gives the one name under which a model's prompts are hashed, whichever of its names a request uses.
Naming = Callable[[str], str]

_SHORTEST_PIECE_BYTES = 256
_PIECES_PER_DOUBLING = 64  # pieces grow along the prompt, so that a long one costs few more hashes
_FIRST_CUTS = [_SHORTEST_PIECE_BYTES * n for n in range(1, 2 * _PIECES_PER_DOUBLING)]
_CUTS = sorted({cut << doubling for cut in _FIRST_CUTS for doubling in range(16)})
_OUTPUT_LIMIT_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_MOST_TOKENS = 2**31
_MOST_MEDIA_TOKENS = 2**29


class _Prefix:
    """Cuts a prompt at the end of each turn and each image, and at offsets that all prompts share."""

    def __init__(self, demand: Demand, model: str, salt: object) -> None:
        self._demand = demand
        self._digest = sha256(repr((model, salt)).encode())
        self._size = 0

    def add(self, pieces: Pieces) -> None:
        """Adds the next turn, or a whole prompt."""
        texts = []
        for piece in pieces:
            if isinstance(piece, bytes):
                texts.append(piece)
            else:
                self._add_text(b"".join(texts), is_end=False)
                self._add_media(piece)
                texts.clear()
        self._add_text(b"".join(texts), is_end=True)
        self._demand.prompt_tokens = _requests.estimate_tokens(self._size)

    def _add_text(self, text: bytes, *, is_end: bool) -> None:
        if not text:
            return
        demand, digest, view, start = self._demand, self._digest, memoryview(text), self._size
        self._size += len(text)
        # The loop is kept bare: at 100 kB, all else in it would cost more than the hashing.
        cuts = _CUTS[bisect_right(_CUTS, start) : bisect_left(_CUTS, self._size)]
        ends = ([*cuts, self._size] if is_end else cuts)[: MAX_PREFIX_HASHES - len(demand.prefix_hashes)]
        digests, at = [], 0
        for end in ends:
            digest.update(view[at : (at := end - start)])
            digests.append(digest.digest())
        if not is_end:
            digest.update(view[at:])
        demand.prefix_hashes.extend(array("Q", b"".join(digests))[::4])
        demand.prefix_ends.extend(map(_requests.estimate_tokens, ends))

    def _add_media(self, media: Media) -> None:
        demand = self._demand
        self._size += _count_media(demand, media.tokens) * _requests.BYTES_PER_TOKEN
        if len(demand.prefix_hashes) < MAX_PREFIX_HASHES:
            self._digest.update(media.content)
            demand.prefix_hashes.append(array("Q", self._digest.digest())[0])
            demand.prefix_ends.append(_requests.estimate_tokens(self._size))


def _count_media(demand: Demand, tokens: int) -> int:
    """Returns the part of them that is within the limit."""
    tokens = min(tokens, _MOST_MEDIA_TOKENS - demand.media_tokens)
    demand.media_tokens += tokens
    return tokens


def demand_of_generate(request: GenerateRequest, naming: Naming = str) -> Demand:
    demand = _requests.generate_demand(request)
    prefix = _Prefix(demand, naming(request.model), None)
    for message in request.chat.messages:
        prefix.add(turn_pieces({"role": message.role, "content": message.content}))
    prefix.add([request.text.encode() or array("I", request.token_ids.ids).tobytes()])
    return demand


def demand_of_http(route: HttpRoute, fields: Mapping[str, Any], naming: Naming = str) -> tuple[str, Demand]:
    """Returns the model that the body's fields name, and the request's demand."""
    model = fields.get("model")
    if not isinstance(model, str | None):
        raise invalid("model must be a string")
    try:
        model = (model or "").encode().decode()
        demand = _of_fields(route, naming(model), fields)
    except UnicodeEncodeError:
        raise invalid("the text holds a lone surrogate, which is not a character") from None
    return model, demand if route.kind is RouteKind.ENGINE else Demand(sequences=0)


def _of_fields(route: HttpRoute, model: str, fields: Mapping[str, Any]) -> Demand:
    limit = next(filter(None, map(_count, filter(None, map(fields.get, _OUTPUT_LIMIT_FIELDS)))), 0)
    demand = Demand(max_output_tokens=min(limit, _MOST_TOKENS) if route.generates else 1)
    prefix = _Prefix(demand, model, fields.get("cache_salt"))
    # With two of these, such as a query and its documents, each sequence takes a prompt from both.
    sides = [_prompts(name, given) for name in route.prompts if (given := fields.get(name))]
    width = max(map(len, sides), default=1)
    demand.sequences = _requests.check_sequences(width * (_count(fields.get("n")) or 1))
    for turn in conversation(route, fields):
        prefix.add(turn)
    other_bytes = 0
    for first, *others in sides:
        prefix.add(pieces := prompt_pieces(first))
        if others:
            other_bytes += sum(_weigh(demand, prompt_pieces(other), 1) for other in others)
        elif width > 1:
            other_bytes += _weigh(demand, pieces, width - 1)
    if route.is_form and (audio := fields.get("file")):
        other_bytes += _weigh(demand, [Media(b"", audio_tokens(audio, len(audio)))], 1)
    if other_bytes:
        other_tokens = _requests.estimate_tokens(other_bytes)
        demand.prompt_tokens = min(demand.prompt_tokens + other_tokens, _MOST_TOKENS)
    return demand


def _prompts(name: str, given: object) -> list[Any]:
    return [{"image_url": url} for url in as_list(given)] if name == "images" else as_list(given)


def _weigh(demand: Demand, pieces: Pieces, times: int) -> int:
    """Counts the media of a prompt that is not hashed, and returns the bytes that the prompt stands for."""
    tokens = _count_media(demand, times * sum(each.tokens for each in pieces if isinstance(each, Media)))
    text_bytes = sum(len(each) for each in pieces if isinstance(each, bytes))
    return times * text_bytes + tokens * _requests.BYTES_PER_TOKEN


def order_of(fields: Mapping[str, Any], header: str | None = None) -> int:
    """vLLM's priority, for which its header comes before the body. The engine refuses a bad one."""
    for given in (header, fields.get("priority")):
        if given is not None:
            try:
                return max(-(2**63), min(int(given), 2**63 - 1))
            except (TypeError, ValueError, OverflowError):
                continue
    return 0


def _count(value: object) -> int:
    """A value of the wrong kind counts as unset, and the engine refuses it in its own words."""
    return value if type(value) is int and value > 0 else 0
