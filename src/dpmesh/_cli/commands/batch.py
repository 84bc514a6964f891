"""`dpctl batch`: answers a file of requests, on the running mesh or on replicas of its own."""

import asyncio
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

from dpmesh._cli import access
from dpmesh._cli.tables import note
from dpmesh._config.flags import read_flags
from dpmesh._config.mesh import MeshConfig
from dpmesh._config.setting import flag_name
from dpmesh._errors import StartError, UsageError
from dpmesh.client._batch.fleet import ready_models, visible_replicas
from dpmesh.client._batch.output import OutputFile, open_output
from dpmesh.client._batch.run import main_model, run
from dpmesh.client._batch.source import Source, open_source
from dpmesh.client._offline.private import private_mesh

# They change how fast the answers come and not what they are, so a resume may set them differently.
_PACE_FLAGS = {
    *("tensor-parallel-size", "pipeline-parallel-size", "enable-expert-parallel"),
    *("gpu-memory-utilization", "kv-cache-memory-bytes", "cpu-offload-gb", "download-dir", "hf-token"),
    *("max-num-seqs", "max-num-batched-tokens", "enforce-eager", "enable-prefix-caching"),
    *("sim-speed", "sim-kv-tokens", "sim-crash-on", "sim-freeze-on"),
}
_OWN_MESH_KEYS = ("engine", "replicas", "gpus", "log_dir", "ray_address", "ray_resources")  # need --model


class _SomeRowsFailed(StartError):
    """The batch ran to its end, and some of its rows are errors."""

    exit_code = 3


async def batch(args: Namespace) -> None:
    if not args.model and (given := [key for key in _OWN_MESH_KEYS if getattr(args, key) is not None]):
        raise UsageError(f"{flag_name(given[0])} needs --model; without it, the running mesh does the work")
    sampling = {"max_tokens": args.max_tokens, "temperature": args.temperature}
    sampling = {name: value for name, value in sampling.items() if value is not None}
    try:
        with open_source(args.input, sampling | ({"model": args.name} if args.name else {})) as source:
            await _complete(args, source, sampling)
    except OSError as error:
        raise StartError(f"{error.filename or args.output}: {error.strerror}") from None


async def _complete(args: Namespace, source: Source, sampling: dict[str, Any]) -> None:
    async with AsyncExitStack() as stack:
        model, engine = args.model, args.engine or "vllm"
        if not args.model:
            client = await stack.enter_async_context(access.client(args))
            served = await ready_models(client)
            model = main_model(source, served)
            engine = next((replica.info.engine for replica in await visible_replicas(client, model)), engine)
        settings = {"model": model, "engine": engine, "flags": _deciding(args.engine_flags), **sampling}
        if not args.model and args.name not in (None, model):
            settings["name"] = args.name  # it may be an adapter
        older = settings | {"flags": _deciding_as_typed(args.engine_flags)}
        output = stack.enter_context(open_output(args.output, source, settings, older))
        if engine == "sim":
            note("The engine is sim: no model is loaded, and the answers are made up.")
        done_before = output.done
        if 0 < done_before < source.count:
            note(f"Resuming: {done_before:,} of {source.count:,} rows are already done.")
        began = time.monotonic()
        try:
            if done_before < source.count and args.model:
                await _run_on_own_replicas(args, engine, source, output)
            elif done_before < source.count:
                await run(client, source, output, model if len(served) == 1 else "")
        except (asyncio.CancelledError, Exception):
            if output.done:
                note(f"Stopped with {output.done:,} of {source.count:,} rows done. Run it again to resume.")
            raise
        output.sort()
    _summarize(output, done_before, time.monotonic() - began)


async def _run_on_own_replicas(args: Namespace, engine: str, source: Source, output: OutputFile) -> None:
    given = {key: getattr(args, key) for key in ("model", "name", *_OWN_MESH_KEYS)} | {"engine": engine}
    async with private_mesh(MeshConfig.private(args.engine_flags, **given), {}, all_replicas=False) as mesh:
        main_model(source, await ready_models(mesh.client))
        await mesh.while_up(run(mesh.client, source, output))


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
    earlier = f" ({done_before:,} done before)" if done_before else ""
    counts = f"{output.done - output.failed:,} answered, {output.failed:,} failed"
    note(f"{output.done:,} rows{earlier} in {elapsed_s:,.1f} s: {counts}. The results are in {output.path}")
    if output.failed:
        raise _SomeRowsFailed(
            f"{output.failed:,} of {output.done:,} rows failed; the first is {output.first_error[1]}"
        )
