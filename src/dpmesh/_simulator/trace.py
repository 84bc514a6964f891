"""Reads a Mooncake trace (JSON lines) or an Azure one (CSV)."""

import csv
import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from dpmesh._errors import UsageError
from dpmesh._simulator.traffic import BLOCK_TOKENS, MAX_REQUESTS, Arrival, Traffic, pieces

MAX_BYTES = 128 << 20
_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
_SEPARATORS = ",;\t|"
_COUNT = re.compile(r"\d{1,9}(\.0|(\.\d{1,9})?[eE]\+?0?\d)?")  # not 4.000, which may be four thousand
_FORMATS = "JSON lines as in Mooncake's traces, or CSV with TIMESTAMP, ContextTokens and GeneratedTokens"


class _BadLine(Exception):
    """A line of the trace cannot be read, and the message says why."""


def read_trace(path: Path, kv_tokens: int, block_tokens: int = BLOCK_TOKENS) -> Traffic:
    """Raises UsageError, with the line where there is one."""
    lines = _lines(path)
    requests: list[Arrival] = []
    columns: tuple[str, list[int], int] | None = None
    for number, line in enumerate(lines, 1):
        try:
            if not line.strip(_SEPARATORS + ' "'):
                continue
            if columns:
                request = _azure(line, *columns)
            elif requests or line.lstrip().startswith("{") or 'input_length"' in line:
                request = _mooncake(line, block_tokens)
            else:
                columns = _header(line)  # anything above it is a title
                continue
            if request.prompt_tokens + request.output_tokens > kv_tokens:
                raise _BadLine(f"the request does not fit in a replica's {kv_tokens} tokens (--kv-tokens)")
            if len(requests) == MAX_REQUESTS:
                raise _BadLine(f"the trace is over the limit of {MAX_REQUESTS} requests")
        except (_BadLine, csv.Error) as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
        requests.append(request)
    if not requests:
        raise UsageError(f"{path}, line 1: no requests from here on; expected {_FORMATS}")
    requests.sort(key=lambda request: request.at_s)
    start_s = requests[0].at_s
    return Traffic([replace(request, at_s=round(request.at_s - start_s, 6)) for request in requests])


def _lines(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB")
    return text.split("\n")


def _mooncake(line: str, block_tokens: int) -> Arrival:
    try:
        row = {key.lower(): value for key, value in json.loads(line).items()}
    except (ValueError, AttributeError, RecursionError):
        raise _BadLine("not a JSON object") from None
    if missing := [key for key in ("timestamp", "input_length", "output_length") if key not in row]:
        raise _BadLine(f"{missing[0]} is missing")
    at_ms, ids = row["timestamp"], row.get("hash_ids") or []
    if type(at_ms) not in (int, float) or not abs(at_ms) < 1e15:
        raise _BadLine(f"timestamp must be a number of milliseconds, not {at_ms!r:.40}")
    if not isinstance(ids, list) or any(type(block_id) is not int for block_id in ids):
        raise _BadLine("hash_ids must be a list of integers")
    prompt = _tokens("input_length", row["input_length"])
    if len(ids) > math.ceil(prompt / block_tokens):
        raise _BadLine(f"{len(ids)} hash_ids are too many for {prompt} tokens; set --block-tokens")
    output = _tokens("output_length", row["output_length"])
    return Arrival(at_ms / 1000, prompt, output, pieces(ids, prompt, block_tokens))


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _header(line: str) -> tuple[str, list[int], int] | None:
    for separator in _SEPARATORS:
        names = ["".join(filter(str.isalnum, cell)).lower() for cell in _cells(line, separator)]
        if sum(column in names for column in _COLUMNS) >= 2:
            if any(names.count(column) != 1 for column in _COLUMNS):
                raise _BadLine("the header needs TIMESTAMP, ContextTokens and GeneratedTokens, once each")
            return separator, [names.index(column) for column in _COLUMNS], len(names)
    return None


def _azure(line: str, separator: str, positions: Sequence[int], width: int) -> Arrival:
    cells = _cells(line, separator)
    if len(cells) <= max(positions) or any(cells[width:]):
        raise _BadLine(f"{len(cells)} field(s), where the header has {width}")
    stamp, prompt, output = (cells[position] for position in positions)
    try:
        at = datetime.fromisoformat(stamp)
    except ValueError:
        raise _BadLine(f"TIMESTAMP must look like 2023-11-16 18:17:03.979, not {stamp!r:.40}") from None
    at_s = at.replace(tzinfo=at.tzinfo or UTC).timestamp()
    return Arrival(at_s, _tokens("ContextTokens", prompt), _tokens("GeneratedTokens", output))


def _tokens(name: str, value: object) -> int:
    """Zero counts as one, since an engine computes at least that."""
    if not (_COUNT.fullmatch(str(value)) and (tokens := float(str(value))).is_integer()):
        raise _BadLine(f"{name} must be a whole number of tokens in plain digits, not {value!r:.40}")
    return max(1, int(tokens))
