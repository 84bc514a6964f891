"""Writes the servers' logs as text or as JSON, as DPCTL_LOG_FORMAT and DPCTL_LOG_LEVEL say."""

import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from dpmesh._errors import UsageError, printable

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_FIELDS = "dpmesh_fields"


def about(request_id: str, span: "Span", **more: object) -> dict[str, object]:
    """The `extra` of a log call about one request."""
    fields: dict[str, object] = {"request_id": request_id}
    if (context := span.get_span_context()).is_valid:
        fields |= {"trace_id": f"{context.trace_id:032x}", "span_id": f"{context.span_id:016x}"}
    return {_FIELDS: {name: value for name, value in (fields | more).items() if value not in ("", None)}}


class _Text(logging.Formatter):
    """Formats a record as text that a terminal will not act on."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value!r}" for name, value in getattr(record, _FIELDS, {}).items())
        return printable(f"{self.formatTime(record)} {record.levelname} {record.message}{fields}")


class _Json(logging.Formatter):
    """Formats a record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, _FIELDS, {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure() -> None:
    """Sends dpmesh's log to standard error, and in the same form the warnings of libraries without a log."""
    formats = {"text": _Text, "json": _Json}
    formatter = formats[_setting("DPCTL_LOG_FORMAT", list(formats))]()
    level = _setting("DPCTL_LOG_LEVEL", ["info", "debug", "warning", "error"])
    handler, log = logging.StreamHandler(), logging.getLogger("dpmesh")
    for each in filter(None, (handler, logging.lastResort)):
        each.setFormatter(formatter)
    log.addHandler(handler)
    log.setLevel(level.upper())
    log.propagate = False


def info_in_bulk(log: logging.Logger, messages: Sequence[str]) -> None:
    """Logs each at the cost of one record in all. They must be printable, with no quote or backslash."""
    for handler in logging.getLogger("dpmesh").handlers if messages else ():
        if isinstance(handler, logging.StreamHandler):
            record = log.makeRecord(log.name, logging.INFO, "", 0, "<>", (), None)
            before, after = handler.format(record).split("<>")
            with suppress(OSError):  # as logging itself would
                handler.stream.write("".join([f"{before}{line}{after}\n" for line in messages]))


def _setting(variable: str, choices: Sequence[str]) -> str:
    """The first choice is the default."""
    value = os.environ.get(variable, "").strip().lower() or choices[0]
    if value not in choices:
        raise UsageError(f"{variable} is {value!r}; it must be one of {', '.join(choices)}")
    return value
