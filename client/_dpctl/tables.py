"""Replicas and models as tables and as JSON."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from dpmesh._errors import one_line
from dpmesh.v1 import fleet_pb2 as fleet

Row = dict[str, Any]


def state_name(replica: fleet.ReplicaStatus) -> str:
    return fleet.ReplicaState.Name(replica.state).removeprefix("REPLICA_STATE_").lower()


def show_replicas(replicas: Sequence[fleet.ReplicaStatus], output: str, *, watching: bool = False) -> None:
    columns = {
        "ID": "{id}",
        "MODEL": "{model}",
        "ENGINE": "{engine}",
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
    if any(replica.last_error for replica in replicas):
        columns["LAST-ERROR"] = "{last_error:.100}"
    _show(list(map(_replica_row, replicas)), columns, output, watching)


def show_status(models: Sequence[fleet.ModelStatus], output: str, *, watching: bool = False) -> None:
    columns = {
        "MODEL": "{model}",
        "READY": "{ready_replicas}/{replicas}",
        "FULL": "{full}",
        "UTIL": "{utilization:.0f}%",
        "LIMITED-BY": "{limiting_resource}",
        "RUNNING": "{running}",
        "QUEUED-REQUESTS": "{queued_requests}",
        "QUEUED-TOKENS": "{queued_tokens}",
    }
    _show(list(map(_model_row, models)), columns, output, watching)


def _replica_row(replica: fleet.ReplicaStatus) -> Row:
    info, load = replica.info, replica.load
    return {
        "id": info.id,
        "model": info.models[0],
        "engine": info.engine,
        "state": state_name(replica),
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
        "restarts": replica.restarts,
        "last_error": replica.last_error.partition("\n")[0],
    }


def _model_row(model: fleet.ModelStatus) -> Row:
    resource = fleet.Resource.Name(model.limiting_resource).removeprefix("RESOURCE_").lower()
    return {
        "model": model.model,
        "aliases": list(model.aliases),
        "replicas": model.replicas,
        "ready_replicas": model.ready_replicas,
        "full": model.full,
        "utilization": model.utilization,
        "limiting_resource": resource if model.limiting_resource else None,
        "running": model.running,
        "queued_requests": model.queued_requests,
        "queued_tokens": model.queued_tokens,
    }


def _show(rows: list[Row], columns: dict[str, str], output: str, watching: bool) -> None:
    if output == "json":
        return print(json.dumps(rows, indent=None if watching else 2), flush=True)
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        cells = {key: _cell(value) for key, value in row.items()}
        table.add_row(*(Text(one_line(template.format_map(cells))) for template in columns.values()))
    console = Console(width=10_000)  # never cut an id to fit
    if watching:
        console.clear() if console.is_terminal else console.line()
    console.print(table)
    if not rows:
        print("No replica has joined the mesh.", file=sys.stderr)


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value in (None, "") else value
