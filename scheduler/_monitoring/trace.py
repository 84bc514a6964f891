"""Describes finished requests as lines of a trace for `dpctl simulate`: times, sizes and keyed hashes."""

import json
import secrets
from collections.abc import Sequence
from hashlib import blake2s

from dpmesh.scheduler._request import LeasedRequest, Request


class TraceLines:
    """Follows each interactive request from `arrived` to `left`. Its owner empties `lines`."""

    def __init__(self, epoch_s: float) -> None:
        """`epoch_s` turns the core's time into Unix time."""
        self.lines: list[str] = []
        self._epoch_s = epoch_s
        # The key is never stored, so that a reader of the trace cannot test a guess at a prompt.
        self._keyed = blake2s(key=secrets.token_bytes(32), digest_size=4)
        self._prefixes: dict[int, tuple[list[int], list[int]]] = {}  # by request id

    def arrived(self, request: Request, hashes: Sequence[int], ends: list[int]) -> None:
        if request.sequences and not request.batch:
            self._prefixes[request.id] = list(hashes), ends

    def left(self, request: Request) -> None:
        self._prefixes.pop(request.id, None)

    def answered(self, ended: Sequence[LeasedRequest], model: str) -> None:
        for leased in ended:
            if leased.request.id in self._prefixes and leased.found_tokens is not None and not leased.moved:
                self._add(leased, model)

    def _add(self, leased: LeasedRequest, model: str) -> None:
        request = leased.request
        hashes, ends = self._prefixes[request.id]
        row: dict[str, object] = {
            "timestamp": round(1000 * (self._epoch_s + request.arrived_at), 1),
            "model": model,
            "input_length": max(1, leased.tokens - request.earlier_tokens),
            "output_length": leased.whole_output_tokens,
        }
        if request.sequences > 1:
            row["sequences"] = request.sequences
        is_one_prompt = request.sequences == 1 or ends[-1:] == [request.prompt_tokens]
        row["prefixes"] = {
            self._name(each): end * leased.tokens // max(1, request.prompt_tokens)
            for each, end in zip(hashes, ends if is_one_prompt else (), strict=False)
        }
        self.lines.append(f"{json.dumps(row, separators=(',', ':'))}\n")

    def _name(self, prefix_hash: int) -> str:
        (keyed := self._keyed.copy()).update(prefix_hash.to_bytes(8))
        return keyed.hexdigest()
