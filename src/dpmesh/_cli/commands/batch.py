"""`dpctl batch`: answers a file of requests, on the running mesh or on replicas of its own."""

import asyncio
import signal
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from typing import Any

from dpmesh._cli import access
from dpmesh._cli.arguments.batch import SAMPLING
from dpmesh._cli.tables import note
from dpmesh._config.flags import read_flags
from dpmesh._config.mesh import MeshConfig
from dpmesh._config.model import declared_names
from dpmesh._config.setting import flag_name
from dpmesh._errors import StartError, UsageError
from dpmesh.client._batch.fleet import ready_models, visible_replicas
from dpmesh.client._batch.notices import about_columns, main_model
from dpmesh.client._batch.reading.formats import STANDARD_STREAM
from dpmesh.client._batch.reading.recipe import Recipe
from dpmesh.client._batch.reading.source import Source, open_source
from dpmesh.client._batch.run import run
from dpmesh.client._batch.writing.locked import TamperedError
from dpmesh.client._batch.writing.output import OutputFile, open_output
from dpmesh.client._offline.private import private_mesh

# They change how fast the answers come and not what they are, so a resume may set them differently.
_PACE_FLAGS = {
    *("tensor-parallel-size", "pipeline-parallel-size", "enable-expert-parallel"),
    *("gpu-memory-utilization", "kv-cache-memory-bytes", "cpu-offload-gb", "download-dir", "hf-token"),
    *("max-num-seqs", "max-num-batched-tokens", "enforce-eager", "enable-prefix-caching", "kv-share", "role"),
    *("sim-speed", "sim-kv-tokens", "sim-crash-on", "sim-freeze-on"),
}
_OWN_MESH_KEYS = ("engine", "replicas", "gpus", "log_dir", "ray_address", "ray_resources")  # need --model
_RECIPE_KEYS = ("override_model", "prompt_column", "prompt_template", "chat", "system", "setting_columns")
_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".arrow", ".zip", ".zst", ".bz2", ".xz")


class _SomeRowsFailed(StartError):
    """The batch ran to its end, and some of its rows are errors."""

    exit_code = 3


async def batch(args: Namespace) -> None:
    if not args.model and (given := [key for key in _OWN_MESH_KEYS if getattr(args, key) is not None]):
        raise UsageError(f"{flag_name(given[0])} needs --model; without it, the running mesh does the work")
    if args.output.suffix.lower() in _OTHER_FORMATS:
        note(f"{args.output} will hold JSON lines; the other formats are .jsonl.gz and .parquet.")
    sampling = {name: getattr(args, name) for name in (*SAMPLING, "stop")} | {"seed": args.request_seed}
    sampling = args.extra_body | {name: value for name, value in sampling.items() if value is not None}
    choices = {key: value for key in _RECIPE_KEYS if (value := getattr(args, key)) not in (None, False)}
    recipe = Recipe(sampling | ({"model": args.name} if args.name else {}), **choices)
    try:
        async with AsyncExitStack() as stack:
            with _interruptible():
                source = stack.enter_context(open_source(args.input, recipe, args.input_format))
            for notice in about_columns(source):
                note(notice)
            await _complete(args, source, sampling | choices, stack)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StartError(f"{error.filename or args.output}: {error.strerror or error}") from None


async def _complete(args: Namespace, source: Source, given: dict[str, Any], stack: AsyncExitStack) -> None:
    """`given` has the flags that shape each request."""
    engine = args.engine or "vllm"
    if args.model:
        own = {key: getattr(args, key) for key in ("model", "name", *_OWN_MESH_KEYS)} | {"engine": engine}
        config = MeshConfig.private(args.engine_flags, **own)
        first, *aliases = declared_names(config.models[0].spec)
        model, notice = args.model, main_model(source, {first: aliases})[1]
    else:
        client = await stack.enter_async_context(access.client(args))
        served = {each.model: each.aliases for each in await ready_models(client)}
        model, notice = main_model(source, served)
        engine = next((replica.info.engine for replica in await visible_replicas(client, model)), engine)
    settings = {"model": model, "engine": engine, "flags": _deciding(args.engine_flags), **given}
    if not args.model and args.name not in (None, model):
        settings["name"] = args.name  # it may be an adapter
    versions = [settings, settings | {"flags": _deciding_as_typed(args.engine_flags)}]
    with _interruptible():
        output = stack.enter_context(open_output(args.output, source, versions, redo_errors=args.redo_errors))
    if notice:
        note(notice)
    if engine == "sim":
        note("The engine is sim: no model is loaded, and the answers are made up.")
    if output.dropped:
        note(f"Dropped {output.dropped:,} earlier result(s), whose rows have changed or gone.")
    done_before, began = output.stock.done, time.monotonic()
    if 0 < done_before < source.count:
        note(f"Resuming: {done_before:,} of {source.count:,} rows are already done.")
    with _saying_what_is_kept(output, source):
        if done_before < source.count and args.model:
            await _run_on_own_replicas(config, source, output)
        elif done_before < source.count:
            await run(client, source, output, model if len(served) == 1 else "")
    with _interruptible():
        output.finish()
    _summarize(output, done_before, time.monotonic() - began)


async def _run_on_own_replicas(config: MeshConfig, source: Source, output: OutputFile) -> None:
    async with private_mesh(config, {}, all_replicas=False) as mesh:
        await ready_models(mesh.client)
        await mesh.while_up(run(mesh.client, source, output))


@contextmanager
def _interruptible() -> Iterator[None]:
    """A pass over a large file holds up the event loop, which would otherwise be the one to hear a signal."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    handlers = [signal.signal(number, signal.default_int_handler) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)


@contextmanager
def _saying_what_is_kept(output: OutputFile, source: Source) -> Iterator[None]:
    try:
        yield
    except TamperedError:
        raise
    except (asyncio.CancelledError, Exception):
        stopped = f"Stopped with {output.stock.done:,} of {source.count:,} rows done."
        if output.stock.done and output.path == STANDARD_STREAM:
            output.finish()
            note(f"{stopped} To resume, give -o a file that holds them.")
        elif output.stock.done:
            note(f"{stopped} Run it again to resume.")
        raise


def _deciding(flags: Sequence[str]) -> dict[str, list[str]]:
    """The flags that can change an answer, in a form that ignores their order and spelling."""
    deciding = (flag for flag in read_flags(flags) if flag.name not in _PACE_FLAGS)
    return {"no-" * flag.negated + flag.name: flag.values for flag in deciding}


def _deciding_as_typed(flags: Sequence[str]) -> dict[str, list[str]]:
    """What version 0.1.0 hashed into its outputs. The only short forms that it knew were -tp and -pp."""
    found = {}
    for first, *values in (flag.words for flag in read_flags(flags)):
        name, _, value = first.lstrip("-").partition("=")
        found[name.replace("_", "-")] = [value, *values] if value else values
    ignored = {*_PACE_FLAGS, "tp", "pp"}
    return {name: values for name, values in found.items() if name.removeprefix("no-") not in ignored}


def _summarize(output: OutputFile, done_before: int, elapsed_s: float) -> None:
    done, failed = output.stock.done, output.stock.failed
    earlier = f" ({done_before:,} done before)" if done_before else ""
    place = "" if output.path == STANDARD_STREAM else f" The results are in {output.path}"
    note(
        f"{done:,} rows{earlier} in {elapsed_s:,.1f} s: {done - failed:,} answered, {failed:,} failed.{place}"
    )
    if failed:
        raise _SomeRowsFailed(
            f"{failed:,} of {done:,} rows failed; the first is {output.stock.first_error[1]}"
        )
