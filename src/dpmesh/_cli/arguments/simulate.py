"""The flags of `dpctl simulate`."""

from argparse import ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from pathlib import Path

from dpmesh._cli.arguments.kinds import Commands, command
from dpmesh._config.model import gibibytes
from dpmesh._config.scheduler import SchedulerSettings
from dpmesh._config.setting import add_settings, number
from dpmesh._config.slo import in_units
from dpmesh._errors import UsageError
from dpmesh._simulator.profile import read_profile
from dpmesh._simulator.traffic import BLOCK_TOKENS, PER_SECOND
from dpmesh._slo import Slo
from dpmesh.replica._engines.sim.hardware import Hardware, StepTime
from dpmesh.replica._engines.sim.host import Sharing

MAX_REPLICAS = 1024
_DEFAULT = " (default: %(default)s)"
_STEP_TERMS = {
    "base_us": "each step",
    "prefill_token_us": "each prompt token",
    "prefill_attention_us": "each pair of a prompt token and one before it",
    "decode_us": "each decoding sequence",
    "decode_context_us": "each token in a decoding sequence's context",
    "request_us": "each request, outside the engine's steps",
    "request_token_us": "each prompt token, outside the engine's steps",
}


def _rate(text: str) -> float | str:
    return text if text == "recorded" else number(float, 1e-6, 1e6)(text)


def _speeds(text: str) -> list[float]:
    return [number(float, 1e-4, 100)(part) for part in text.split(",")]


def _slo_value(name: str, most: float) -> Callable[[str], float]:
    """Unlike a mesh, a replay may be given a limit of zero, or one that nothing can miss."""
    return lambda text: number(float, 0, most)(str(in_units(name, text)))


_rate.__name__, _speeds.__name__ = "rate", "speed"  # argparse names a bad value by its function


def add(commands: Commands) -> None:
    summary = "replay a trace on modelled engines, to find a fleet's capacity or the fleet for a rate"
    examples = ["dpctl simulate trace.jsonl --replicas 8", "dpctl simulate trace.csv --size-for 40 -o json"]
    parser = command(commands, "simulate", "simulate:simulate", summary, *examples, uses_mesh=False)
    parser.add_argument("trace", type=Path, metavar="TRACE", help="from --record-trace, or a public trace")
    parser.add_argument("--model", metavar="NAME", help="replay only the requests to this model")
    parser.add_argument(
        "--time-unit", choices=PER_SECOND, help="of its timestamps; default: that of the trace's format"
    )
    size = number(int, 1, 2**31)
    parser.add_argument(
        "--replicas", type=number(int, 1, MAX_REPLICAS), default=8, metavar="N", help=_DEFAULT
    )
    parser.add_argument(
        "--policy",
        default=SchedulerSettings.policy,
        metavar="NAME",
        help="dpmesh's or a peer's rule" + _DEFAULT,
    )
    add_settings(parser, SchedulerSettings, "no_rebalance")
    question = parser.add_mutually_exclusive_group()
    rates = "requests a second, or `recorded` for the trace's own"
    question.add_argument("--rate", type=_rate, metavar="RPS", help=f"replay once, at this rate: {rates}")
    question.add_argument(
        "--size-for", type=_rate, metavar="RPS", help="find the fewest replicas for this rate"
    )
    parser.add_argument(
        "--loop",
        type=number(float, 1, 1e5),
        metavar="SECONDS",
        help="repeat the trace for at least this long",
    )
    parser.add_argument(
        "--block-tokens", type=size, default=BLOCK_TOKENS, metavar="N", help="of each hash id" + _DEFAULT
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw latency against rate: .png, .svg or .pdf"
    )
    parser.add_argument("-o", "--output", choices=["table", "json"], default="table")

    engines = parser.add_argument_group("engines", "The defaults model an 8B model on an H100.")
    engines.add_argument(
        "--profile",
        type=Path,
        metavar="FILE",
        help="take these from `dpctl verify -o json`; flags override it",
    )
    for name in ("max_num_seqs", "max_num_batched_tokens", "kv_tokens"):
        engines.add_argument(
            _flag(name), type=size, default=getattr(Hardware, name), metavar="N", help=_DEFAULT
        )
    engines.add_argument(
        "--kv-block-tokens", type=size, default=1, metavar="N", help="only whole blocks are reused" + _DEFAULT
    )
    for name, unit in _STEP_TERMS.items():
        engines.add_argument(
            _flag(name),
            type=number(float, 100 if name == "base_us" else 0, 1e8),
            default=getattr(StepTime, name, 0),
            metavar="US",
            help=f"microseconds for {unit}{_DEFAULT}",
        )
    engines.add_argument(
        "--speed",
        type=_speeds,
        default=[1.0],
        metavar="F[,F...]",
        help="divides step times; a list alternates",
    )
    engines.add_argument(
        "--async-scheduling",
        action=BooleanOptionalAction,
        default=False,
        help="plan each step during the one before, as vLLM can",
    )
    engines.add_argument(
        "--prefix-caching", action=BooleanOptionalAction, default=True, help="reuse shared prefixes"
    )

    sharing = parser.add_argument_group("KV sharing", "The default speeds are assumptions.")
    sharing.add_argument(
        "--kv-share",
        dest="gib",
        type=gibibytes,
        default=Sharing.gib,
        metavar="GIB",
        help="host memory for each replica's KV, which the others can pull" + _DEFAULT,
    )
    for flag, name, least, metavar, meaning in (
        ("--kv-token-kib", "token_kib", 0.01, "KIB", "the size of one token's KV"),
        ("--host-gb-s", "host_gb_s", 1e-3, "X", "gigabytes a second from host memory to a GPU"),
        ("--peer-gb-s", "peer_gb_s", 1e-3, "X", "gigabytes a second that one replica can pull, or give"),
    ):
        kind, default = number(float, least, 1e5), getattr(Sharing, name)
        sharing.add_argument(
            flag, dest=name, type=kind, default=default, metavar=metavar, help=meaning + _DEFAULT
        )
    sharing.add_argument(
        "--prefill-replicas",
        type=number(int, 0, MAX_REPLICAS),
        default=0,
        metavar="N",
        help="so many have --role prefill, and the others --role decode",
    )

    slo = parser.add_argument_group("SLO", "The scheduler is told it, and each replay is graded by it.")
    for flags, name, most, meaning in (
        ("--ttft --first-token-s", "ttft_s", 1e6, "seconds allowed to the first token"),
        ("--prefill-factor", "prefill_factor", 1e6, "plus this many times the request's cold prefill"),
        ("--tpot --token-s", "tpot_s", 1e6, "mean seconds allowed for each later token"),
        ("--slo-share --share", "share", 1, "of the requests that must meet both"),
    ):
        slo.add_argument(
            *flags.split(),
            dest=name,
            type=_slo_value(name, most),
            default=getattr(Slo, name),
            metavar="X",
            help=meaning + _DEFAULT,
        )


def profile_defaults(args: Namespace) -> dict[str, object]:
    """The values in --profile, each checked as its flag would be."""
    values, types = read_profile(args.profile), {each.dest: each.type for each in args.parser._actions}
    for name, value in values.items():
        try:
            if types[name]:
                values[name] = types[name](str(value))
            elif not isinstance(value, bool):
                raise ArgumentTypeError("must be true or false")
        except (ValueError, ArgumentTypeError) as error:
            raise UsageError(f"{args.profile}: {name} cannot be {value!r:.40} ({error})") from None
    return values


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
