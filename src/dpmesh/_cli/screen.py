"""Lays out the overview for a terminal. Every cell is a Text, since rich reads markup in a string."""

import time
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from dpmesh._cli.tables import attainment, duration
from dpmesh.client._overview import Row

_HEALTH_STYLES = {"ok": "green", "waiting": "default", "broken": "red", "down": "red"}  # or else yellow
_FULL_PERCENT = 95
_BARS = "▁▂▃▄▅▆▇█"
_LEAST_HEIGHT = 12
_MAX_ERRORS = 5
_MAX_EVENTS = 10
_KEYS = "q quits, s sorts, arrows and space scroll"


@dataclass
class Screen:
    """The mesh's overview, with how the user has sorted and scrolled it."""

    view: Row
    busiest_first: bool = False  # otherwise by id; the broken always come first
    first_row: int = 0
    shown_rows: int = 0

    def whole(self, width: int) -> RenderableType:
        replicas, events = self._ordered(), self.view["events"]
        errors = [Text(line.plain) for line in _errors(self.view, replicas)]
        return Group(
            *self._head(),
            _models(self.view["models"], width),
            *_section(None, [self._replicas(replicas, width)]),
            *_section("LAST ERRORS", errors),
            *_section("EVENTS", [Text(line.plain) for line in _events(events[-_MAX_EVENTS:])]),
        )

    def fitted(self, width: int, height: int) -> RenderableType:
        """Exactly fills the terminal. The replicas get the lines that the rest leaves, and scroll."""
        replicas, models, events = self._ordered(), self.view["models"], self.view["events"]
        models = sorted(models, key=lambda m: (m["ready_replicas"] > 0, not m["full"]))[: max(1, height // 8)]
        spare = max(0, height - _LEAST_HEIGHT)
        errors = _section("LAST ERRORS", _errors(self.view, replicas)[: min(_MAX_ERRORS, spare // 6)])
        room = height - 3 - len(models) - 2 - len(errors) - 1  # the head, the replicas' headings, the keys
        glance = _glance(replicas, width) if len(replicas) > room - 2 - height // 8 else []
        glance = glance if len(glance) <= spare // 4 else []
        room -= len(glance)
        event_lines = min(len(events), _MAX_EVENTS, max(height // 8, room - len(replicas) - 2))
        history = _section("EVENTS", _events(events[len(events) - event_lines :]))
        self.shown_rows = max(1, room - len(history))
        self.first_row = max(0, min(self.first_row, len(replicas) - self.shown_rows))
        shown = replicas[self.first_row : self.first_row + self.shown_rows]
        place = f"{self.first_row + bool(shown)}-{self.first_row + len(shown)} of {len(replicas)}"
        order = "busiest first" if self.busiest_first else "by id"
        return Group(
            *self._head(),
            *glance,
            _models(models, width),
            *_section(None, [self._replicas(shown, width)]),
            *errors,
            *history,
            *[Text()] * (self.shown_rows - len(shown)),
            _line((f"Replicas {place}, {order}. {_KEYS}", "dim")),
        )

    def _ordered(self) -> list[Row]:
        def rank(replica: Row) -> tuple[object, ...]:
            stem, _, number = replica["id"].rpartition("-")
            busy = -replica["utilization"] if self.busiest_first else 0
            return not replica["broken"], busy, stem, len(number), number

        return sorted(self.view["replicas"], key=rank)

    def _head(self) -> list[Text]:
        view = self.view
        last = {name: values[-1] if values else None for name, values in view["series"].items()}
        totals = (
            f"{_count(last['output_tokens_per_s'])} tokens/s out, {_count(last['prefilled_tokens_per_s'])} "
            f"prefilled; {_count(last['requests_per_s'])} req/s; first token "
            f"{duration(last['first_token_p50_s'])}, p95 {duration(last['first_token_p95_s'])}"
        )
        made_up = "  (sim engine)" if any(r["engine"] == "sim" for r in view["replicas"]) else ""
        verdict = (view["summary"], f"bold {_HEALTH_STYLES.get(view['health'], 'yellow')}")
        return [_line(f"{_clock(view['time_s'])}  ", verdict, (made_up, "dim")), _line(totals)]

    def _replicas(self, replicas: list[Row], width: int) -> Table:
        headings = ["REPLICA", "STATE", "UTIL", "RUN", "ROOM", "QUEUED", "KV", "TOK/S", "HITS", "RESTARTS"]
        has_roles = any(each["role"] for each in self.view["replicas"])
        shows_sources = width >= 100 and any(map(_has_fetched, self.view["replicas"]))
        headings[2:2] = ["ROLE"] * has_roles
        headings[-1:-1] = ["GPU/HOST/PEER"] * shows_sources
        rows = []
        for replica in replicas:
            style = "red" if replica["broken"] else "" if replica["state"] == "ready" else "dim"
            cells = [
                replica["id"],
                replica["state"],
                *[replica["role"] or "-"] * has_roles,
                _percent(replica["utilization"]),
                *(_count(replica[name]) for name in ("running", "seq_headroom", "queued_tokens")),
                _percent(replica["kv_percent"]),
                _count(replica["output_tokens_per_s"]),
                _percent(replica["cache_hit_percent"]),
                *[_sources(replica)] * shows_sources,
                _count(replica["restarts"]),
            ]
            rows.append([Text(cell, style) for cell in cells])
            rows[-1][2 + has_roles].style = style or ("yellow" if _is_full(replica) else "")
        if width >= 110 and len(self.view["models"]) > 1:
            headings.insert(1, "MODEL")
            for row, replica in zip(rows, replicas, strict=True):
                row.insert(1, _ending(Text(replica["model"]), width // 5))
        return _table(headings, rows, width, left=headings.index("UTIL"))


def _models(models: list[Row], width: int) -> Table:
    headings = ["MODEL", "LIMITED-BY", "READY", "FULL", "UTIL", "RUN", "WAITING", "QUEUED", "SLO-MET"]
    rows = [
        [
            Text(model["model"]),
            Text(model["limiting_resource"] or "-"),
            Text(f"{model['ready_replicas']}/{model['replicas']}"),
            Text("yes", "yellow") if model["full"] else Text("no" if model["ready_replicas"] else "-"),
            Text(_percent(model["utilization"])),
            *(Text(_count(model[name])) for name in ("running", "queued_requests", "queued_tokens")),
            Text(attainment(model["slo"]), "yellow" if model["slo"] and model["slo"]["missed"] else ""),
        ]
        for model in models
    ]
    return _table(headings, rows, width, left=2)


def _glance(replicas: list[Row], width: int) -> list[Text]:
    """A character for each replica, for a fleet that the table cannot show whole."""

    def mark(replica: Row) -> tuple[str, str]:
        if replica["state"] != "ready":
            return ("!", "bold red reverse") if replica["broken"] else ("·", "dim")
        bar = _BARS[max(0, min(len(_BARS) - 1, int(replica["utilization"] * len(_BARS) / 100)))]
        return bar, "yellow" if _is_full(replica) else "blue"

    marks = list(map(mark, replicas))
    return [_line(*marks[start : start + width]) for start in range(0, len(marks), width)]


def _has_fetched(replica: Row) -> bool:
    return bool(replica["cached_tokens"]["host"] or replica["cached_tokens"]["peer"])


def _sources(replica: Row) -> str:
    counts = replica["cached_tokens"].values()
    return "/".join(f"{100 * each / sum(counts):.0f}" for each in counts) + "%" if any(counts) else "-"


def _is_full(replica: Row) -> bool:
    return bool(replica["utilization"] >= _FULL_PERCENT)


def _table(headings: list[str], rows: list[list[Text]], width: int, left: int) -> Table:
    """Only the first column gives way, and it keeps its names' ends, which is where they differ."""
    columns = zip(map(Text, headings), *rows, strict=True)
    first, *others = (max(cell.cell_len for cell in column) for column in columns)
    gap = 2 if first + sum(others) + 2 * len(others) <= width else 1
    room = max(len(headings[0]), width - sum(others) - gap * len(others))
    table = Table(box=None, padding=(0, gap, 0, 0), pad_edge=False, header_style="bold")
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="left" if number < left else "right", no_wrap=True)
    for name, *cells in rows:
        table.add_row(_ending(name, room), *cells)
    return table


def _ending(text: Text, cells: int) -> Text:
    if text.cell_len <= cells:
        return text
    end = text.plain[-cells:]
    while cell_len(end) >= cells:
        end = end[1:]
    return Text(f"…{end}", text.style)


def _section(title: str | None, lines: "list[Text] | list[Table]") -> list[RenderableType]:
    return [Text(), *([Text(title, "bold")] if title else []), *lines] if lines else []


def _errors(view: Row, replicas: list[Row]) -> list[Text]:
    return [
        *(_line((warning, "yellow")) for warning in view["warnings"]),
        *(_line((each["id"], "red"), f"  vanished from {each['host']}") for each in view["lost"]),
        *(
            _line((replica["id"], "red" if replica["broken"] else "dim"), f"  {replica['last_error']}")
            for replica in replicas
            if replica["last_error"]
        ),
    ]


def _events(events: list[Row]) -> list[Text]:
    return [
        _line((f"{_clock(event['time_s'])}  ", "dim"), (event["text"], "red" if event["bad"] else ""))
        for event in reversed(events)
    ]


def _line(*parts: str | tuple[str, str]) -> Text:
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def _clock(time_s: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(time_s))


def _count(value: float | None) -> str:
    if value is None:
        return "-"
    if value < 10:
        return f"{round(value, 1):g}"
    if value < 9999.5:
        return f"{value:.0f}"
    return f"{value / 1e3:.0f}k" if value < 999_500 else f"{value / 1e6:.1f}M"


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"
