"""The flags of the commands that serve: up, scheduler, replica and shim."""

from argparse import SUPPRESS
from pathlib import Path

from dpmesh._cli.arguments.kinds import Commands, Parser, address, command, number, text
from dpmesh._limits import (
    MAX_REPLICAS,
    MAX_REPLICAS_PER_HOST,
    MAX_WAIT_S,
    SCALE_DOWN_AFTER_S,
    STALL_TIMEOUT_S,
)
from dpmesh._net.address import DEFAULT_SCHEDULER
from dpmesh._net.transport import MAX_REQUEST_BYTES
from dpmesh.scheduler._routing.policy import POLICIES
from dpmesh.scheduler._settings import SchedulerSettings

MAX_SHIM_WORKERS = 64
ENGINES = ("vllm", "sim")
_ENGINE_FLAGS = "Any other flag after MODEL goes to the engine: every flag of `vllm serve`, or the sim's own."


def add_engine(parser: Parser, default: str | None) -> None:
    parser.add_argument(
        "--engine", choices=ENGINES, default=default, help="sim makes up its tokens and needs no GPU"
    )


def add_placement(parser: Parser) -> None:
    parser.add_argument(
        "--replicas",
        type=number(int, 1, MAX_REPLICAS_PER_HOST),
        metavar="N",
        help="default: as many as the GPUs hold, or 1 without GPUs",
    )
    parser.add_argument(
        "--gpus",
        metavar="LIST",
        help="indices or UUIDs, such as 0,1; default: the visible ones that have room",
    )
    parser.add_argument("--log-dir", metavar="DIR", help="default: a new temporary folder")


def add_bounds(parser: Parser, defaults: tuple[str, str, str]) -> None:
    parser.add_argument(
        "--min-replicas",
        type=number(int, 0, MAX_REPLICAS),
        metavar="N",
        help=f"follow the load, down to this many; 0 frees the GPUs when idle (default: {defaults[0]})",
    )
    parser.add_argument(
        "--max-replicas",
        type=number(int, 1, MAX_REPLICAS),
        metavar="N",
        help=f"follow the load, up to this many (default: {defaults[1]})",
    )
    parser.add_argument(
        "--scale-down-after",
        type=number(float, 1, MAX_WAIT_S),
        metavar="SECONDS",
        help=f"how long the load must stay low before replicas are removed (default: {defaults[2]})",
    )


def add(commands: Commands) -> None:
    up = command(
        commands,
        "up",
        "up:up",
        "start a scheduler, a shim and a replica on each GPU",
        examples=[
            "dpctl up Qwen/Qwen3-8B --max-model-len 8192",
            "dpctl up Qwen/Qwen3-8B --min-replicas 0 --max-replicas 4",
            "dpctl up Qwen/Qwen3-8B --join head:7070 --token-file token  # add this host's GPUs",
        ],
        uses_mesh=False,
    )
    scheduler = command(
        commands,
        "scheduler",
        "serve:scheduler",
        "run the scheduler alone",
        examples=["dpctl scheduler --listen 0.0.0.0:7070 --token-file token"],
        uses_mesh=False,
    )
    replica = command(
        commands,
        "replica",
        "serve:replica",
        "run one replica alone",
        examples=["dpctl replica Qwen/Qwen3-8B --scheduler head:7070 --token-file token -tp 2"],
    )
    shim = command(
        commands,
        "shim",
        "serve:shim",
        "run the OpenAI-compatible shim alone",
        examples=["dpctl shim --scheduler head:7070 --token-file token --port 8000"],
    )
    add_up(up)
    _add_scheduler(scheduler)
    _add_keys(scheduler)
    _add_replica(replica)
    _add_shim(shim, "--workers")
    _add_keys(shim)
    _add_drain_timeout(shim)

    up.add_argument("--private", dest="run", action="store_const", const="private:private", help=SUPPRESS)
    replica.add_argument(
        "--listen",
        type=address,
        metavar="HOST:PORT",
        help="default: any free port, on the interface that reaches the scheduler",
    )
    replica.add_argument(
        "--advertise",
        type=address,
        metavar="HOST:PORT",
        help="where clients reach it, if not where it listens",
    )
    replica.add_argument("--replica-id", help=SUPPRESS)  # how a supervisor keeps the id across restarts


def add_up(parser: Parser) -> None:
    """Whatever `supervise` reads."""
    _add_replica(parser, "?")
    parser.add_argument("-f", "--file", type=Path, metavar="MESH.yaml", help="serve the models that it lists")
    add_placement(parser)
    add_bounds(parser, ("1, given a maximum", "as --replicas, given a minimum", f"{SCALE_DOWN_AFTER_S:g}"))
    parser.add_argument(
        "--join", type=address, metavar="HOST:PORT", help="start only replicas, for that scheduler"
    )
    parser.add_argument(
        "--advertise",
        type=lambda host: address(f"[{host.strip('[]')}]:0" if ":" in host else f"{host}:0").host,
        metavar="HOST",
        help="where other hosts reach these replicas; default: the interface that reaches the scheduler",
    )
    _add_scheduler(parser)
    _add_keys(parser)
    _add_shim(parser, "--shim-workers")


def _add_replica(parser: Parser, models: str | None = None) -> None:
    parser.epilog = _ENGINE_FLAGS
    parser.set_defaults(engine_flags=[])
    parser.add_argument(
        "model",
        type=text,
        nargs=models,
        metavar="MODEL",
        help="a Hugging Face name or a folder",
    )
    parser.add_argument("--name", type=text, metavar="ALIAS", help="serve the model under this name")
    add_engine(parser, default="vllm")
    _add_drain_timeout(parser)
    parser.add_argument(
        "--stall-timeout",
        type=number(float, 1, 86_400),
        default=STALL_TIMEOUT_S,
        metavar="SECONDS",
        help="how long a busy engine may go without a step, unless it is known to be slow "
        "(default: %(default)s)",
    )


def _add_scheduler(parser: Parser) -> None:
    parser.add_argument(
        "--listen",
        type=address,
        default=DEFAULT_SCHEDULER,
        metavar="HOST:PORT",
        help="the scheduler's address (default: %(default)s)",
    )
    parser.add_argument(
        "--policy", choices=POLICIES, default=SchedulerSettings.policy, help="default: %(default)s"
    )
    parser.add_argument(
        "--max-queue",
        type=number(int, 0, 1_000_000),
        default=SchedulerSettings.max_queue,
        metavar="N",
        help="requests that may wait for each model (default: %(default)s)",
    )
    parser.add_argument(
        "--max-queue-tokens",
        type=number(int, 0, 10**12),
        default=SchedulerSettings.max_queue_tokens,
        metavar="N",
        help="prompt tokens that may wait for each model (default: %(default)s)",
    )


def _add_keys(parser: Parser) -> None:
    parser.add_argument(
        "--api-key",
        action="append",
        default=[],
        metavar="KEY",
        help="a caller's key, then any of ,tenant=NAME ,priority=batch ,max-requests=N; may be repeated",
    )
    parser.add_argument("--api-key-file", metavar="FILE", help="the same, one key on each line")


def _add_drain_timeout(parser: Parser) -> None:
    parser.add_argument(
        "--drain-timeout",
        type=number(float, 0, 86_400),
        default=30,
        metavar="SECONDS",
        help="how long open requests get after SIGTERM or Ctrl-C (default: %(default)s)",
    )


def _add_shim(parser: Parser, workers_flag: str) -> None:
    port = number(int, 0, 65535)
    parser.add_argument("--host", default="127.0.0.1", help="the shim's interface (default: %(default)s)")
    parser.add_argument("--port", type=port, default=8000, help="HTTP (default: %(default)s; 0: any free)")
    parser.add_argument("--grpc-port", type=port, default=7071, metavar="PORT", help="default: %(default)s")
    parser.add_argument(
        "--max-request-mib",
        type=number(int, 1, MAX_REQUEST_BYTES >> 20),
        default=MAX_REQUEST_BYTES >> 20,
        metavar="N",
        help="the largest body (default and most: %(default)s)",
    )
    parser.add_argument(
        workers_flag,
        type=number(int, 1, MAX_SHIM_WORKERS),
        default=1,
        metavar="N",
        help="processes that share the shim's ports, each using up to one core (default: %(default)s)",
    )
