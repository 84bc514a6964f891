"""The sim engine's flags, and its start."""

import argparse
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NoReturn

from dpmesh._errors import StartError, UsageError
from dpmesh._tasks import background
from dpmesh.replica._engines.engine import Engine, EngineSpec, Footprint
from dpmesh.replica._engines.fingerprint import fingerprint, identity
from dpmesh.replica._engines.ranks import read_ranks
from dpmesh.replica._engines.sim.batcher import Hardware
from dpmesh.replica._engines.sim.engine import SimEngine, SimSettings


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"sim engine: {message}")


def _parse(spec: EngineSpec) -> tuple[SimSettings, argparse.Namespace]:
    parser = _Parser(add_help=False, allow_abbrev=False)
    defaults = SimSettings(spec.name or spec.model)
    sizes = {
        "--max-num-seqs": Hardware.max_num_seqs,
        "--max-num-batched-tokens": Hardware.max_num_batched_tokens,
        "--max-model-len": defaults.max_model_len,
        "--max-loras": defaults.max_loras,
        "--sim-kv-tokens": Hardware.kv_tokens,
        "--sim-speed": Hardware.speed,
        "--tensor-parallel-size -tp": 1,
        "--pipeline-parallel-size -pp": 1,
    }
    actions = [
        parser.add_argument(*flag.split(), type=type(size), default=size) for flag, size in sizes.items()
    ]
    parser.add_argument("--seed", type=int)
    parser.add_argument("--revision")
    parser.add_argument("--quantization", "-q")
    parser.add_argument("--enable-lora", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--sim-crash-on")
    parser.add_argument("--sim-freeze-on")
    parser.add_argument("--enable-expert-parallel", "-ep", action="store_true")
    args = parser.parse_args(ranks.other_flags if (ranks := read_ranks(spec.flags)) else spec.flags)
    for action in actions:
        if not 0 < getattr(args, action.dest) < 2**31:
            parser.error(f"{action.option_strings[0]} must be above 0 and below 2^31")
    settings = SimSettings(
        model=defaults.model,
        weights=fingerprint(identity(spec.model, args.revision), args.quantization),
        max_loras=args.max_loras if args.enable_lora else 0,
        hardware=Hardware(args.max_num_seqs, args.max_num_batched_tokens, args.sim_kv_tokens, args.sim_speed),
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
