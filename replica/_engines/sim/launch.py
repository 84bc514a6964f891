"""The sim engine's flags, and its start."""

import argparse
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NoReturn

from dpmesh._config.flags import spellings
from dpmesh._errors import StartError, UsageError
from dpmesh._tasks import background
from dpmesh.replica._engines.engine import Engine, EngineSpec, Footprint
from dpmesh.replica._engines.fingerprint import fingerprint, identity
from dpmesh.replica._engines.ranks import read_ranks
from dpmesh.replica._engines.sim.engine import SimEngine
from dpmesh.replica._engines.sim.hardware import Hardware
from dpmesh.replica._engines.sim.host import Sharing
from dpmesh.replica._engines.sim.parts import SimSettings


class _SimParser(argparse.ArgumentParser):
    """A parser that raises its errors, and names the sim engine in them."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"sim engine: {message}")


def _parse(spec: EngineSpec) -> tuple[SimSettings, argparse.Namespace]:
    parser = _SimParser(add_help=False, allow_abbrev=False)
    defaults = SimSettings(spec.name or spec.model)
    sizes = {
        "max-num-seqs": Hardware.max_num_seqs,
        "max-num-batched-tokens": Hardware.max_num_batched_tokens,
        "max-model-len": defaults.max_model_len,
        "max-loras": defaults.max_loras,
        "sim-kv-tokens": Hardware.kv_tokens,
        "sim-speed": Hardware.speed,
        "tensor-parallel-size": 1,
        "pipeline-parallel-size": 1,
    }
    for name, size in sizes.items():
        parser.add_argument(*spellings(name), type=type(size), default=size)
    for name in ("revision", "quantization", "sim-crash-on", "sim-freeze-on"):
        parser.add_argument(*spellings(name))
    parser.add_argument(*spellings("served-model-name"), nargs="+", default=[])
    parser.add_argument(*spellings("seed"), type=int)
    parser.add_argument(*spellings("enable-lora"), action=argparse.BooleanOptionalAction, default=True)
    for name in ("enable-expert-parallel", "enable-sleep-mode"):
        parser.add_argument(*spellings(name), action="store_true")
    args = parser.parse_args(ranks.other_flags if (ranks := read_ranks(spec.flags)) else spec.flags)
    for name in sizes:
        if not 0 < getattr(args, name.replace("-", "_")) < 2**31:
            parser.error(f"--{name} must be above 0 and below 2^31")
    model, *aliases = dict.fromkeys(filter(None, (spec.name, *args.served_model_name))) or [spec.model]
    settings = SimSettings(
        model=model,
        aliases=tuple(aliases),
        weights=fingerprint(identity(spec.model, args.revision), args.quantization),
        quantization=args.quantization,
        max_loras=args.max_loras if args.enable_lora else 0,
        hardware=Hardware(
            args.max_num_seqs,
            args.max_num_batched_tokens,
            args.sim_kv_tokens,
            args.sim_speed,
            sharing=Sharing(spec.kv_share_gib),
        ),
        max_model_len=args.max_model_len,
        seed=secrets.randbits(31) if args.seed is None else args.seed,
        crash_on=args.sim_crash_on,
        freeze_on=args.sim_freeze_on,
    )
    return settings, args


def footprint(spec: EngineSpec) -> Footprint:
    settings, args = _parse(spec)
    alone = Footprint(
        settings.model, "none", args.tensor_parallel_size * args.pipeline_parallel_size, args.seed
    )
    return ranks.footprint(alone) if (ranks := read_ranks(spec.flags)) else alone


@asynccontextmanager
async def open_engine(spec: EngineSpec, on_step: Callable[[], None]) -> AsyncIterator[Engine]:
    settings, _ = _parse(spec)
    if settings.crash_on and settings.crash_on in spec.model:
        raise StartError(f"model {spec.model!r} failed to load: its name matches --sim-crash-on")
    engine = SimEngine(settings, on_step)
    async with background(engine.run()):
        yield engine
