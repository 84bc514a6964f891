"""`dpctl rollout`."""

import shlex
from argparse import Namespace

from dpmesh._cli import access, tables
from dpmesh._cli.following import counts_row, following, note
from dpmesh._config.flags import flag_key
from dpmesh._errors import StartError, one_line
from dpmesh._lifecycle import CANNOT_START, READY, WARMING
from dpmesh.client._control import Control
from dpmesh.client._overview import state_name
from dpmesh.v1.operations_pb2 import ModelProgress, Unit

# They belong to `up`, and a replica that was given one would leave its supervisor's sight.
_NOT_THE_ENGINES = {
    "model": "give new weights with --weights",
    "name": "a rollout keeps the model's name",
    "replicas": "use `dpctl scale`",
    "min-replicas": "use `dpctl scale`",
    "max-replicas": "use `dpctl scale`",
    "hf-token": "set HF_TOKEN where the replicas are started",
    **dict.fromkeys(("engine", "gpus", "listen", "advertise", "replica-id"), "it is fixed when `up` starts"),
}


async def rollout(args: Namespace) -> None:
    if args.engine_flags and not flag_key(word := args.engine_flags[0]):
        args.parser.error(f"{word} is not a flag; did you mean --weights {word}?")
    for key in map(flag_key, args.engine_flags):
        if key in _NOT_THE_ENGINES:
            args.parser.error(f"--{key} cannot be rolled out: {_NOT_THE_ENGINES[key]}")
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
        if not args.no_wait:
            progress = await _until_rolled(control, progress)
    row = counts_row(progress) | _rollout_row(progress)
    if args.output == "json":
        tables.show_json(row)
    if row["state"] in ("rolled_back", "stuck") and not (args.abort and row["state"] == "rolled_back"):
        raise StartError(_summary(row))
    if args.output != "json":
        print(one_line(_summary(row)))


async def _until_rolled(control: Control, first: ModelProgress) -> ModelProgress:
    known = {unit.id: _doing(unit) for unit in first.units if unit.state == READY}
    error = ""
    async for progress in following(control, first):
        if progress.rolling and error != progress.spec.rollout_error:
            note(f"Rolling back: {(error := progress.spec.rollout_error)}")
        now = {unit.id: _doing(unit) for unit in progress.units}
        for unit_id in known | now:
            if known.get(unit_id) != now.get(unit_id):
                note(f"{unit_id}: {now.get(unit_id, 'removed')}")
        known = now
        # The replica that takes over from the last failed one may still be loading.
        if not progress.rolling and not (
            progress.spec.rollout_error and any(u.state in WARMING for u in progress.units)
        ):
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
