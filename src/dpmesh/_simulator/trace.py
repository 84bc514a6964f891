"""Reads a trace: JSON lines as dpmesh, Mooncake or Qwen-Bailian write them, or Azure's or BurstGPT's CSV."""

import csv
import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dpmesh._errors import UsageError
from dpmesh._limits import MAX_SEQUENCES, MAX_TRACE_BYTES, MAX_TRACE_REQUESTS
from dpmesh._simulator.traffic import BLOCK_TOKENS, PER_SECOND, Arrival, Traffic, pieces

_AZURE = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_BURST_GPT = ("Timestamp", "Request tokens", "Response tokens")
_BAILIAN_BLOCK_TOKENS = 16
_SEPARATORS = ",;\t|"
_COUNT = re.compile(r"\d{1,9}(\.0|(\.\d{1,9})?[eE]\+?0?\d)?")  # not 4.000, which may be four thousand
_TIME = re.compile(r"\d{1,19}(\.\d{1,18})?([eE][+-]?[01]?\d)?")
_FORMATS = "JSON lines as in Mooncake's traces, or CSV with TIMESTAMP, ContextTokens and GeneratedTokens"


class _BadLine(Exception):
    """A line of the trace cannot be read, and the message says why."""


def read_trace(
    path: Path, kv_tokens: int, block_tokens: int = BLOCK_TOKENS, unit: str | None = None, model: str = ""
) -> Traffic:
    """Raises UsageError, with the line where there is one. Without a `unit`, the format's own holds."""
    requests: list[Arrival] = []
    rows, table = _JsonRows(block_tokens, unit, model), None
    for number, line in enumerate(_lines(path), 1):
        try:
            if not line.strip(_SEPARATORS + ' "'):
                continue
            if table:
                found = [table.read(line)]
            elif rows.models or line.lstrip().startswith("{") or 'input_length"' in line:
                found = rows.read(line)
            else:
                table = _Table.under(line, unit)  # anything above its header is a title
                continue
            if any(each.prompt_tokens + each.output_tokens > kv_tokens for each in found[:1]):
                raise _BadLine(f"the request does not fit in a replica's {kv_tokens} tokens (--kv-tokens)")
            if len(requests) + len(found) > MAX_TRACE_REQUESTS:
                raise _BadLine(f"the trace is over the limit of {MAX_TRACE_REQUESTS} requests")
        except (_BadLine, csv.Error) as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
        requests += found
    named = ", ".join(sorted(filter(None, rows.models))[:20])
    if model and model not in rows.models:
        raise UsageError(f"{path} has no requests to {model!r}; it names {named or 'no models'}")
    if len(rows.models) > 1 and not model and rows.is_recorded:
        raise UsageError(f"{path} has several models, so choose one with --model: {named}")
    if not requests:
        raise UsageError(f"{path}, line 1: no requests from here on; expected {_FORMATS}")
    requests.sort(key=lambda request: request.at_s)
    start_s = requests[0].at_s
    return Traffic([replace(request, at_s=round(request.at_s - start_s, 6)) for request in requests])


def _lines(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TRACE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_TRACE_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_TRACE_BYTES >> 20} MiB")
    return text.split("\n")


class _JsonRows:
    """Reads the lines of a trace in JSON, and keeps those of one model if one is chosen."""

    def __init__(self, block_tokens: int, unit: str | None, model: str) -> None:
        self._block_tokens, self._unit, self._model = block_tokens, unit, model
        self.models: set[str] = set()
        self.is_recorded = False  # by dpmesh, where each model has replicas of its own
        self._piece_tokens: dict[int, int] = {}

    def read(self, line: str) -> list[Arrival]:
        """Gives one arrival for each of the request's sequences."""
        try:
            row = {key.lower(): value for key, value in json.loads(line).items()}
        except (ValueError, AttributeError, RecursionError):
            raise _BadLine("not a JSON object") from None
        if missing := [key for key in ("timestamp", "input_length", "output_length") if key not in row]:
            raise _BadLine(f"{missing[0]} is missing")
        self.models.add(model := str(row.get("model", "")))
        self.is_recorded |= "prefixes" in row
        if self._model not in ("", model):
            return []
        is_bailian = "chat_id" in row and "parent_chat_id" in row
        if type(stamp := row["timestamp"]) not in (int, float) or not abs(stamp) < 1e19:
            raise _BadLine(f"timestamp must be a number, not {stamp!r:.40}")
        prompt, output = (_tokens(name, row[name]) for name in ("input_length", "output_length"))
        if (sequences := _tokens("sequences", row.get("sequences", 1))) > MAX_SEQUENCES:
            raise _BadLine(f"sequences is over the limit of {MAX_SEQUENCES}")
        if "prefixes" in row:
            found = self._recorded_pieces(row["prefixes"], prompt)
        elif is_bailian and self._block_tokens == BLOCK_TOKENS:
            found = _block_pieces(row.get("hash_ids") or [], prompt, _BAILIAN_BLOCK_TOKENS)
        else:
            found = _block_pieces(row.get("hash_ids") or [], prompt, self._block_tokens)
        at_s = stamp / PER_SECOND[self._unit or ("s" if is_bailian else "ms")]
        return [Arrival(at_s, prompt, output, found)] * sequences

    def _recorded_pieces(self, ends: Any, prompt_tokens: int) -> list[tuple[int, int]]:
        """Where a prefix ends is an estimate that differs between prompts, so the first one read holds."""
        if not isinstance(ends, dict) or any(type(end) is not int for end in ends.values()):
            raise _BadLine("prefixes must be an object whose values are whole numbers")
        key, total, found = 0, 0, []
        for name, end in ends.items():
            key = hash((key, int.from_bytes(name.lower().encode(errors="replace")))) % 2**64
            tokens = self._piece_tokens.setdefault(key, max(0, min(end, prompt_tokens) - total))
            if (total := total + tokens) > prompt_tokens:
                break
            found += [(key, tokens)] if tokens else []
        return found


def _block_pieces(ids: Any, prompt_tokens: int, block_tokens: int) -> list[tuple[int, int]]:
    if not isinstance(ids, list) or any(type(block_id) is not int for block_id in ids):
        raise _BadLine("hash_ids must be a list of integers")
    if len(ids) > math.ceil(prompt_tokens / block_tokens):
        raise _BadLine(f"{len(ids)} hash_ids are too many for {prompt_tokens} tokens; set --block-tokens")
    return pieces(ids, prompt_tokens, block_tokens)


class _Table:
    """Reads the rows under the header of a CSV trace."""

    def __init__(
        self, separator: str, header: Sequence[str], columns: Sequence[str], unit: str | None
    ) -> None:
        if any(header.count(_plain(column)) != 1 for column in columns):
            raise _BadLine(f"the header needs {columns[0]}, {columns[1]} and {columns[2]}, once each")
        self._separator, self._width, self._columns = separator, len(header), columns
        self._positions = [header.index(_plain(column)) for column in columns]
        self._unit = unit or ("s" if columns == _BURST_GPT else "")

    @classmethod
    def under(cls, line: str, unit: str | None) -> "_Table | None":
        for separator in _SEPARATORS:
            header = list(map(_plain, _cells(line, separator)))
            for columns in (_AZURE, _BURST_GPT):
                if sum(_plain(column) in header for column in columns) >= 2:
                    return cls(separator, header, columns, unit)
        return None

    def read(self, line: str) -> Arrival:
        cells = _cells(line, self._separator)
        if len(cells) <= max(self._positions) or any(cells[self._width :]):
            raise _BadLine(f"{len(cells)} field(s), where the header has {self._width}")
        stamp, *sizes = (cells[position] for position in self._positions)
        prompt, output = map(_tokens, self._columns[1:], sizes)
        return Arrival(self._seconds(stamp), prompt, output)

    def _seconds(self, stamp: str) -> float:
        if self._unit and _TIME.fullmatch(stamp):
            return float(stamp) / PER_SECOND[self._unit]
        try:
            at = datetime.fromisoformat(stamp)
        except ValueError:
            number = "12.5" if self._unit else "a number, with --time-unit"
            raise _BadLine(
                f"{self._columns[0]} must look like 2023-11-16 18:17:03.979 or {number}, not {stamp!r:.40}"
            ) from None
        return at.replace(tzinfo=at.tzinfo or UTC).timestamp()


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()


def _tokens(name: str, value: object) -> int:
    """Zero counts as one, since an engine computes at least that."""
    if not (_COUNT.fullmatch(str(value)) and (tokens := float(str(value))).is_integer()):
        raise _BadLine(f"{name} must be a whole number in plain digits, not {value!r:.40}")
    return max(1, int(tokens))
