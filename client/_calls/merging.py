"""Merges the answers to a request's slices into the answer that one replica would have given."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from dpmesh._bodies import to_json
from dpmesh._errors import MeshError
from dpmesh._net.transport import MAX_REPLY_BYTES
from dpmesh.client._calls.slices import Slice
from dpmesh.client._streams.link import TokenCounts
from dpmesh.v1.error_pb2 import TOO_LARGE
from dpmesh.v1.inference_pb2 import GenerateResponse, Usage

Json = dict[str, Any]
_DATA, _END = b"data: ", b"\n\n"
_DONE = b"data: [DONE]"
_INDEX = b'"choices":[{"index":'  # quotes within a JSON string are escaped, so no text can hold this


class Merge(Protocol):
    """The state of one merged answer."""

    has_failed: bool  # an answer held an error, which ends the merged one

    def add(self, piece: Slice, part: bytes) -> bytes:
        """Takes the next part of a slice's answer, and returns what can go out now."""

    def finish(self) -> bytes:
        """The rest, once every slice has ended or one has failed."""


def total_counts(counts: Mapping[Slice, TokenCounts]) -> TokenCounts:
    """A prompt counts once, however many slices have run it."""
    firsts = [each for piece, each in counts.items() if not piece.choices.start]
    prompt, cached = sum(each.prompt for each in firsts), sum(each.cached for each in firsts)
    return TokenCounts(prompt, cached, sum(each.output for each in counts.values()))


def _total_usage(usages: Mapping[Slice, Json], *, streamed: bool) -> Json:
    """For a list, vLLM gives the cache hit of the prompt that it came to first in a stream, or else last."""
    firsts = [usages[piece] for piece in sorted(usages, key=_first_index) if not piece.choices.start]
    total = dict(firsts[0 if streamed else -1])
    total["prompt_tokens"] = total["total_tokens"] = sum(usage["prompt_tokens"] for usage in firsts)
    if total.get("completion_tokens") is not None:
        total["completion_tokens"] = sum(usage["completion_tokens"] for usage in usages.values())
        total["total_tokens"] += total["completion_tokens"]
    if details := total.get("completion_tokens_details"):
        each = [usage.get("completion_tokens_details") or {} for usage in usages.values()]
        total["completion_tokens_details"] = {k: sum(one.get(k) or 0 for one in each) for k in details}
    return total


def _first_index(piece: Slice) -> int:
    return piece.whole_index(0)


class TypedMerge:
    """Merges streams of serialized GenerateResponses."""

    has_failed = False

    def __init__(self) -> None:
        self._has_begun = False
        self._counts: dict[Slice, TokenCounts] = {}

    def add(self, piece: Slice, part: bytes) -> bytes:
        response = GenerateResponse.FromString(part)
        for output in response.outputs:
            output.index = piece.whole_index(output.index)
        if self._has_begun:
            response.request_id = response.replica_id = ""
        self._has_begun = True
        if response.HasField("usage"):
            usage = response.usage
            self._counts[piece] = TokenCounts(
                usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
            )
            response.ClearField("usage")
        return response.SerializeToString()

    def finish(self) -> bytes:
        prompt, cached, output = total_counts(self._counts)
        usage = Usage(prompt_tokens=prompt, cached_tokens=cached, completion_tokens=output)
        return GenerateResponse(usage=usage).SerializeToString()


class EventMerge:
    """Merges streams of OpenAI's server-sent events."""

    def __init__(self) -> None:
        self.has_failed = False
        self._names: Json = {}  # the id and the time of the first chunk
        self._unended: dict[Slice, bytes] = {}  # a middleware may cut an event in two
        self._heads: dict[Slice, tuple[bytes, bytes]] = {}  # a chunk up to its index, as it comes and goes
        self._usages: dict[Slice, Json] = {}
        self._usage_chunk: Json = {}

    def add(self, piece: Slice, part: bytes) -> bytes:
        *events, self._unended[piece] = (self._unended.get(piece, b"") + part).split(_END)
        return b"".join([self._event(piece, event) for event in events if not self.has_failed])

    def _event(self, piece: Slice, event: bytes) -> bytes:
        head, new_head = self._heads.get(piece, (b"", b""))
        if head and event.startswith(head) and b'},{"index":' not in event:  # most, which need no parsing
            index, _, rest = event[len(head) :].partition(b",")
            return b"%b%d,%b\n\n" % (new_head, piece.whole_index(int(index)), rest)
        if event == _DONE:
            return b""
        if not event.startswith(_DATA):  # a comment
            return event + _END
        chunk = json.loads(event[len(_DATA) :])
        if "error" in chunk:
            self.has_failed = True
            return event + _END
        self._names = self._names or {name: chunk[name] for name in ("id", "created") if name in chunk}
        chunk |= self._names
        if not chunk["choices"] and chunk.get("usage"):
            chunk.pop("metrics", None)  # vLLM gives them only for a request of one sequence
            self._usages[piece], self._usage_chunk = chunk["usage"], chunk
            return b""
        for choice in chunk["choices"]:
            choice["index"] = piece.whole_index(choice["index"])
        merged = _DATA + to_json(chunk)
        if _INDEX in event:
            self._heads[piece] = event.partition(_INDEX)[0] + _INDEX, merged.partition(_INDEX)[0] + _INDEX
        return merged + _END

    def finish(self) -> bytes:
        if self.has_failed or not self._usages:
            return _DONE + _END
        usage = _total_usage(self._usages, streamed=True)
        return _DATA + to_json(self._usage_chunk | {"usage": usage}) + _END + _DONE + _END


class BodyMerge:
    """Merges unstreamed JSON replies. `results` names their list of choices or embeddings."""

    has_failed = False

    def __init__(self, slices: Sequence[Slice], results: str) -> None:
        self.size_bytes = 0
        self._bodies = {piece: bytearray() for piece in slices}
        self._results = results

    def add(self, piece: Slice, part: bytes) -> bytes:
        self._bodies[piece] += part
        self.size_bytes += len(part)
        if self.size_bytes > MAX_REPLY_BYTES:
            raise MeshError(TOO_LARGE, f"the reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB")
        return b""

    def finish(self) -> bytes:
        """It may run in a thread, so it goes by steps between which the event loop can run."""
        whole: Json = {}
        results, usages = {}, {}
        for piece, body in self._bodies.items():
            reply = json.loads(body, object_hook=lambda fields: fields)
            for result in reply.pop(self._results):
                index = result["index"] = piece.whole_index(result["index"])
                results[index] = to_json(result)
            whole, usages[piece] = whole or reply, reply["usage"]
        whole["usage"] = _total_usage(usages, streamed=False)
        if "metrics" in whole:  # vLLM gives them only for a request of one sequence
            whole["metrics"] = None
        listed = b",".join(results[index] for index in sorted(results))
        return b'%b,"%b":[%b]}' % (to_json(whole)[:-1], self._results.encode(), listed)
