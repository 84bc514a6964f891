"""`dpctl scale`, `slo` and `rollout`: change a running model, and follow it until the change is done."""

import asyncio
import shlex
from argparse import Namespace
from collections.abc import AsyncIterator

from dpmesh._cli import access, tables
from dpmesh._cli.commands.following import POLL_INTERVAL_S, note_if_unsaved, outlasting
from dpmesh._cli.tables import note
from dpmesh._config.flags import flag_key
from dpmesh._config.serve_flags import warnings_about, with_config
from dpmesh._config.setting import read_settings
from dpmesh._config.slo import FIELDS, SloSettings
from dpmesh._errors import MeshError, StartError, one_line
from dpmesh._lifecycle import CANNOT_START, READY, SETTLED, WARMING
from dpmesh.client._control import Control
from dpmesh.client._overview import state_name
from dpmesh.v1.error_pb2 import MODEL_NOT_FOUND
from dpmesh.v1.operations_pb2 import ModelProgress, Unit

_COLUMNS = {
    "MODEL": "{model}",
    "READY": "{ready_replicas}",
    "WANTED": "{wanted_replicas}",
    "MIN": "{min_replicas}",
    "MAX": "{max_replicas}",
    "SCALE-DOWN-AFTER": "{scale_down_after_s:g} s",
}
# They belong to `up`, and a replica that was given one would leave its supervisor's sight.
_NOT_THE_ENGINES = {
    "model": "give new weights with --weights",
    "name": "a rollout keeps the model's name",
    "replicas": "use `dpctl scale`",
    "min-replicas": "use `dpctl scale`",
    "max-replicas": "use `dpctl scale`",
    **{field.flag.removeprefix("--"): "use `dpctl slo`" for field in FIELDS.values()},
    "hf-token": "set HF_TOKEN where the replicas are started",
    **dict.fromkeys(
        ("engine", "gpus", "listen", "advertise", "replica-id", "kv-share", "role"),
        "it is fixed when `up` starts",
    ),
}


async def scale(args: Namespace) -> None:
    bounds = {
        "min_replicas": args.min_replicas,
        "max_replicas": args.max_replicas,
        "scale_down_after_s": args.scale_down_after,
    }
    ways = [args.replicas is not None, any(value is not None for value in bounds.values()), args.reset]
    if sum(ways) > 1:
        args.parser.error("give only one of N, the bounds and --reset")
    async with access.control(args) as control:
        if any(ways):
            progress = await control.scale(args.model, args.replicas, **bounds, reset=args.reset)
            note_if_unsaved(progress.unsaved and not args.reset)
        else:
            progress = await control.progress(args.model)
        if progress.supervisors and progress.wanted_replicas > progress.room:
            note(f"There is room for {progress.room} now; the others will wait for GPUs.")
        if args.wait:
            progress = await _until_scaled(control, progress)
    tables.show([_counts_row(progress)], _COLUMNS, args.output)


async def _until_scaled(control: Control, first: ModelProgress) -> ModelProgress:
    async for progress in _following(control, first):
        if broken := [unit for unit in progress.units if unit.state in CANNOT_START and not unit.leaving]:
            raise StartError(f"replica {broken[0].id} failed: {broken[0].failure}")
        wanted = max(0, progress.wanted_replicas - progress.unsupervised_replicas)
        settled = all(unit.state in SETTLED and not unit.leaving for unit in progress.units)
        if settled and len(progress.units) == wanted:
            break
    return progress


async def slo(args: Namespace) -> None:
    changes = read_settings(SloSettings, vars(args)).stated
    async with access.control(args) as control:
        if changes or args.reset:
            progress = await control.set_slo(args.model, **changes, reset=args.reset)
        else:
            progress = await control.progress(args.model)
    if not progress.HasField("slo"):
        raise StartError("this scheduler's version has no SLO to show; upgrade it")
    if changes and not progress.supervisors:
        note("This change lasts while the scheduler or a replica runs. To keep it, give it to the scheduler.")
    elif changes:
        note_if_unsaved(progress.unsaved)
    tables.show_slo(args.model, progress.slo, args.output)


async def rollout(args: Namespace) -> None:
    if args.engine_flags and not flag_key(word := args.engine_flags[0]):
        args.parser.error(f"{word} is not a flag; did you mean --weights {word}?")
    args.engine_flags = with_config(args.engine_flags)
    for key in map(flag_key, args.engine_flags):
        if key in _NOT_THE_ENGINES:
            args.parser.error(f"--{key} cannot be rolled out: {_NOT_THE_ENGINES[key]}")
    for warning in warnings_about(args.engine_flags):
        tables.note(warning)
    changes = bool(args.weights or args.engine_flags or args.without)
    if (args.abort or args.status) and (changes or args.ready_timeout):
        args.parser.error("--abort and --status take no changes")
    if not (changes or args.reset or args.restart or args.abort or args.status):
        args.parser.error(
            "give --weights or a flag to change, or --restart to replace the replicas as they are"
        )
    async with access.control(args) as control:
        if args.status:
            progress = await control.progress(args.model)
        elif args.abort:
            progress = await control.abort_rollout(args.model)
        else:
            progress = await control.rollout(
                args.model,
                weights=args.weights,
                flags=args.engine_flags,
                without=args.without,
                ready_timeout_s=args.ready_timeout,
                reset=args.reset,
            )
        note_if_unsaved(progress.unsaved and changes)
        if not args.no_wait:
            progress = await _until_rolled(control, progress)
    row = _counts_row(progress) | _rollout_row(progress)
    if args.output == "json":
        tables.show_json(row)
    if row["state"] in ("rolled_back", "stuck") and not (args.abort and row["state"] == "rolled_back"):
        raise StartError(_summary(row))
    if args.output != "json":
        print(one_line(_summary(row)))


async def _until_rolled(control: Control, first: ModelProgress) -> ModelProgress:
    known = {unit.id: _doing(unit) for unit in first.units if unit.state == READY}
    error = ""
    async for progress in _following(control, first):
        if progress.rolling and error != progress.spec.rollout_error:
            note(f"Rolling back: {(error := progress.spec.rollout_error)}")
        now = {unit.id: _doing(unit) for unit in progress.units}
        for unit_id in known | now:
            if known.get(unit_id) != now.get(unit_id):
                note(f"{unit_id}: {now.get(unit_id, 'removed')}")
        known = now
        # The replica that takes over from the last failed one may still be loading.
        recovering = progress.spec.rollout_error and any(unit.state in WARMING for unit in progress.units)
        if not (progress.rolling or recovering):
            break
    return progress


def _doing(unit: Unit) -> str:
    if unit.waiting_for:
        return f"waiting for {unit.waiting_for}"
    return "draining" if unit.leaving else state_name(unit.state)


def _rollout_row(progress: ModelProgress) -> tables.Row:
    spec = progress.spec
    updated = sum(unit.revision == spec.revision.id for unit in progress.units)
    broken = [unit.failure for unit in progress.units if unit.state in CANNOT_START]
    if progress.rolling:
        state = "rolling_back" if spec.rollout_error else "rolling"
    elif updated < len(progress.units) or (spec.rollout_error and broken):
        state = "stuck"
    else:
        state = "rolled_back" if spec.rollout_error else "complete" if spec.revision.id else "none"
    return {
        "state": state,
        "updated_replicas": updated,
        "unsupervised_replicas": progress.unsupervised_replicas,
        "weights": spec.revision.weights or None,
        "flags": list(spec.revision.flags),
        "without": list(spec.revision.without),
        "error": "; then: ".join(filter(None, [spec.rollout_error, *broken[: state == "stuck"]])) or None,
    }


def _summary(row: tables.Row) -> str:
    name, error = row["model"], row["error"]
    return {
        "none": f"{name} has had no rollout.",
        "rolling": f"{name} is being rolled out; see `dpctl rollout {shlex.quote(name)} --status`.",
        "rolling_back": f"{name} is being rolled back: {error}",
        "rolled_back": f"the rollout of {name} was rolled back: {error}",
        "stuck": f"the replicas of {name} could not all be replaced: {error}",
        "complete": f"{name} is rolled out."
        + f" {row['unsupervised_replicas']} with no supervisor stay as they were."
        * bool(row["unsupervised_replicas"]),
    }[row["state"]]


async def _following(control: Control, progress: ModelProgress) -> AsyncIterator[ModelProgress]:
    """Yields the model's progress at intervals. It outlasts a restart of the scheduler, as the work does."""
    name, supervised = progress.spec.name, progress.supervisors

    async def look() -> ModelProgress:
        if not (found := await control.progress(name)).supervisors and supervised:
            raise MeshError(MODEL_NOT_FOUND, f"the supervisors of {name!r} have gone")
        return found

    while True:
        yield progress
        await asyncio.sleep(POLL_INTERVAL_S)
        progress = await outlasting(look)


def _counts_row(progress: ModelProgress) -> tables.Row:
    ready = sum(unit.state == READY for unit in progress.units)
    return {
        "model": progress.spec.name,
        "ready_replicas": ready + progress.unsupervised_replicas,
        "wanted_replicas": progress.wanted_replicas,
        "min_replicas": progress.scaling.min_replicas,
        "max_replicas": progress.scaling.max_replicas,
        "scale_down_after_s": progress.scaling.scale_down_after_s,
    }
