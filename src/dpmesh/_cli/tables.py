"""What dpctl's commands print: tables, JSON and notes on progress."""

import json
import math
import sys
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size

from dpmesh._errors import one_line, printable
from dpmesh.client._health import Diagnosis, role_name
from dpmesh.client._overview import cached_row, health_row, model_row, slo_row, state_name
from dpmesh.v1 import fleet_pb2 as fleet

Row = dict[str, Any]
_NO_REPLICA = "No replica has joined the mesh."
_CLEAR_SCREEN = "\x1b[2J\x1b[H"


def show_replicas(replicas: Sequence[fleet.ReplicaStatus], output: str, *, watching: bool = False) -> None:
    columns = {
        "ID": "{id}",
        "MODEL": "{model}",
        "ENGINE": "{engine}",
        **({"ROLE": "{role}"} if any(replica.info.role for replica in replicas) else {}),
        "STATE": "{state}",
        "UTIL": "{utilization:.0f}%",
        "RUNNING": "{running}",
        "WAITING": "{waiting}",
        "QUEUED-TOKENS": "{queued_tokens}",
        "FREE-BLOCKS": "{free_blocks}/{total_blocks}",
        "HEADROOM": "{seq_headroom}",
        "SERVED": "{served}",
        "RESTARTS": "{restarts}",
        "ADDRESS": "{address}",
    }
    if any(replica.waiting_for for replica in replicas):
        columns["WAITING-FOR"] = "{waiting_for}"
    if any(replica.last_error for replica in replicas):
        columns["LAST-ERROR"] = "{last_error:.100}"
    show(list(map(replica_row, replicas)), columns, output, watching=watching, if_empty=_NO_REPLICA)


def show_status(
    models: Sequence[fleet.ModelStatus], verdict: Diagnosis, output: str, *, watching: bool = False
) -> None:
    """What is wrong is also put in words, on standard error."""
    columns = {
        "MODEL": "{model}",
        "READY": "{ready_replicas}/{replicas}",
        "FULL": "{full}",
        "UTIL": "{utilization:.0f}%",
        "LIMITED-BY": "{limiting_resource}",
        "RUNNING": "{running}",
        "QUEUED-REQUESTS": "{queued_requests}",
        "QUEUED-TOKENS": "{queued_tokens}",
        "SLO-MET": "{attainment}",
        "HEALTH": "{health}",
    }
    rows = [model_row(model) | health_row(verdict.of(model.model)) for model in models]
    if output != "json":
        rows = [row | {"attainment": attainment(row["slo"])} for row in rows]
    show(
        rows, columns, output, watching=watching, if_empty=_NO_REPLICA if verdict.health == "waiting" else ""
    )
    if output != "json" and verdict.health != "ok" and (rows or verdict.health != "waiting"):
        note(verdict.summary)
        for problem in verdict.problems:
            if problem.detail:
                note(f"Warning: {problem.detail}")


def show_slo(model: str, slo: fleet.SloStatus, output: str) -> None:
    row = {"model": model, **slo_row(slo)}
    if output == "json":
        return show_json(row)

    def line(name: str, label: str, value: str, otherwise: str) -> Row:
        return {"label": label, "value": value, "source": "stated" if name in slo.stated else otherwise}

    def seconds(value: float | None) -> str:
        return "-" if value is None else f"{value * 1000:.3g} ms" if value < 0.9995 else f"{value:.4g} s"

    lines = [
        line("ttft_s", "TTFT", seconds(row["ttft_s"]), "scales to the engine"),
        line("prefill_factor", "Prefill factor", f"{slo.prefill_factor:g}", "default"),
        line("tpot_s", "TPOT", seconds(row["tpot_s"]), "scales to the engine"),
        line("share", "Share", f"{100 * slo.share:g}%", "default"),
        line("", "Attainment", _share(row["attainment"]), f"of {slo.recent_requests:,} recent request(s)"),
    ]
    show(lines, {"SLO": "{label}", "VALUE": "{value}", "SOURCE": "{source}"}, output)
    if slo.unattainable:
        note(f"Warning: even an idle replica cannot meet this SLO: {slo.unattainable}")


def attainment(slo: Row | None) -> str:
    """The share of recent requests that met the SLO, and the goal."""
    return f"{_share(slo['attainment'])}/{100 * slo['share']:g}%" if slo else "-"


def _share(value: float | None) -> str:
    """It is rounded down, so that a near miss does not look like the goal."""
    return "-" if value is None else f"{math.floor(1000 * value + 1e-9) / 10:g}%"


def report(value: object, text: str, output: str) -> None:
    """Prints what a command did, as `text` or with `-o json` as `value`."""
    if output == "json":
        return show_json(value)
    print(printable(text), flush=True)


def report_replicas(replicas: Sequence[fleet.ReplicaStatus], text: str, output: str) -> None:
    report(list(map(replica_row, replicas)), text, output)


def note(text: str) -> None:
    """Tells the user of progress, on standard error so that a pipe gets only the result."""
    print(one_line(text), file=sys.stderr, flush=True)


def replica_row(replica: fleet.ReplicaStatus) -> Row:
    info, load = replica.info, replica.load
    return {
        "id": info.id,
        "model": info.models[0],
        "engine": info.engine,
        "role": role_name(info.role),
        "state": state_name(replica.state),
        "address": info.address,
        "host": info.host,
        "pid": info.pid,
        "running": load.running,
        "waiting": load.waiting,
        "queued_tokens": load.queued_tokens,
        "free_blocks": load.free_blocks,
        "total_blocks": info.capacity.total_blocks,
        "seq_headroom": load.seq_headroom,
        "utilization": replica.utilization,
        "served": load.served,
        "cached_tokens": cached_row(load),
        "restarts": replica.restarts,
        "waiting_for": replica.waiting_for,
        "last_error": replica.last_error.partition("\n")[0],
    }


def show(
    rows: Sequence[Row], columns: dict[str, str], output: str, *, watching: bool = False, if_empty: str = ""
) -> None:
    """JSON holds the whole rows. `columns` maps each heading of the table to a format string over a row."""
    if output == "json":
        return show_json(rows, watching=watching)
    lines = [list(columns)]  # rich's Table takes over a second for 1,024 replicas, 36 times as long
    for row in rows:
        cells = {key: _cell(value) for key, value in row.items()}
        lines.append([one_line(template.format_map(cells)) for template in columns.values()])
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    if watching:
        print(_CLEAR_SCREEN if sys.stdout.isatty() else "\n", end="")
    padded = ("  ".join(map(set_cell_size, line, widths)).rstrip() for line in lines)
    print("\n".join(padded), flush=True)
    if if_empty and not rows:
        print(if_empty, file=sys.stderr)


def show_json(value: object, *, watching: bool = False) -> None:
    """A watch prints one line for each update."""
    print(json.dumps(value, indent=None if watching else 2), flush=True)


def duration(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value in (None, "") else value
