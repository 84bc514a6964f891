"""`dpctl lora`: adds, removes and lists LoRA adapters."""

from argparse import Namespace
from functools import partial
from typing import Any

from dpmesh._cli import access, tables
from dpmesh._cli.commands.following import note_if_unsaved, outlasting
from dpmesh._errors import StartError
from dpmesh.v1.adapters_pb2 import AdapterStatus


async def add(args: Namespace) -> None:
    async with access.control(args) as control:
        await control.status()  # so that a scheduler that was never there is not waited for
        adding = partial(control.add_adapter, args.name, args.source, model=args.model or "")
        status = await outlasting(adding, is_known=False)
    note_if_unsaved(status.unsaved)
    row = _row(status)
    later = f"; {len(status.loading)} more will load it" if status.loading else ""
    text = f"{args.name} is served by {len(status.serving)} replica(s) of {status.model}{later}"
    tables.report(row, text, args.output)
    if status.errors:
        raise StartError(
            f"{len(status.errors)} replica(s) cannot load it, and will keep trying; {row['error']}"
        )


async def remove(args: Namespace) -> None:
    async with access.control(args) as control:
        status = await control.remove_adapter(args.name)
    tables.report(_row(status), f"{args.name} is removed from {status.model}", args.output)


async def list_adapters(args: Namespace) -> None:
    async with access.control(args) as control:
        rows = list(map(_row, await control.adapters()))
    columns = {
        "NAME": "{name}",
        "MODEL": "{model}",
        "SERVING": "{serving_replicas}/{replicas}",
        "VERSION": "{version}",
        "SOURCE": "{source}",
    }
    if any(row["error"] for row in rows):
        columns["ERROR"] = "{error}"
    tables.show(rows, columns, args.output, if_empty="No adapter has been added.")


def _row(status: AdapterStatus) -> dict[str, Any]:
    adapter, errors = status.adapter, dict(sorted(status.errors.items()))
    return {
        "name": adapter.name,
        "model": status.model,
        "source": adapter.source or None,
        "version": f"{adapter.version:016x}" if adapter.version else None,
        "replicas": len(status.serving) + len(status.loading) + len(errors),
        "serving_replicas": len(status.serving),
        "serving": list(status.serving),
        "loading": list(status.loading),
        "errors": errors,
        "error": next((f"{replica_id}: {why}" for replica_id, why in errors.items()), None),
    }
