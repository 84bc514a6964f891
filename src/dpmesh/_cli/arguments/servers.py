"""The flags of the commands that serve: up, scheduler, replica and shim."""

from argparse import SUPPRESS
from pathlib import Path

from dpmesh._cli.arguments.kinds import Commands, Parser, command
from dpmesh._config.engine import ENGINES
from dpmesh._config.mesh import MAX_SHIM_WORKERS, MeshConfig, address
from dpmesh._config.model import ModelConfig
from dpmesh._config.scheduler import SchedulerSettings
from dpmesh._config.setting import add_settings, number, text
from dpmesh._config.shim import ShimSettings
from dpmesh._config.slo import SloSettings

_ENGINE_FLAGS = "Any other flag after MODEL goes to the engine: every flag of `vllm serve`, or the sim's own."


def add_engine(parser: Parser, default: str | None) -> None:
    parser.add_argument(
        "--engine", choices=ENGINES, default=default, help="sim makes up its tokens and needs no GPU"
    )


def add(commands: Commands) -> None:
    up = command(
        commands,
        "up",
        "serve:up",
        "start a scheduler, a shim and a replica on each GPU",
        "dpctl up Qwen/Qwen3-8B --max-model-len 8192",
        "dpctl up Qwen/Qwen3-8B --min-replicas 0 --max-replicas 4",
        "dpctl up Qwen/Qwen3-8B --join head:7070 --token-file token  # add this host's GPUs",
        uses_mesh=False,
    )
    scheduler = command(
        commands,
        "scheduler",
        "serve:scheduler",
        "run the scheduler alone",
        "dpctl scheduler --listen 0.0.0.0:7070 --token-file token",
        uses_mesh=False,
    )
    replica = command(
        commands,
        "replica",
        "serve:replica",
        "run one replica alone",
        "dpctl replica Qwen/Qwen3-8B --scheduler head:7070 --token-file token -tp 2",
    )
    shim = command(
        commands,
        "shim",
        "serve:shim",
        "run the OpenAI-compatible shim alone",
        "dpctl shim --scheduler head:7070 --token-file token --port 8000",
    )
    add_up(up)
    add_settings(scheduler, MeshConfig, "listen")
    add_settings(scheduler, SchedulerSettings)
    add_settings(scheduler.add_argument_group("SLO", "The default for every model."), SloSettings)
    _add_keys(scheduler)
    add_settings(shim, ShimSettings)
    explained = "processes that share its ports, each using up to one core (default: 1)"
    shim.add_argument(
        "--workers", type=number(int, 1, MAX_SHIM_WORKERS), default=1, metavar="N", help=explained
    )
    shim.add_argument(
        "--take-over", action="store_true", help="replace the shim on this port, with no connection refused"
    )
    _add_keys(shim)
    add_settings(shim, MeshConfig, "drain_timeout")
    _add_replica(replica)
    add_settings(replica, ModelConfig, "sleep_after", "kv_share", "role")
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
    """Declares the flags that `dpctl up` and `dpctl ray up` share."""
    _add_replica(parser, "?")
    parser.add_argument("-f", "--file", type=Path, metavar="MESH.yaml", help="serve the models that it lists")
    add_settings(parser, ModelConfig)
    add_settings(parser.add_argument_group("SLO", "With -f, the default for the file's models."), SloSettings)
    add_settings(parser, MeshConfig, "log_dir", "state_dir", "join", "advertise", "listen")
    add_settings(parser, SchedulerSettings)
    _add_keys(parser)
    add_settings(parser, ShimSettings)
    add_settings(parser, MeshConfig, "shim_workers")


def _add_replica(parser: Parser, models: str | None = None) -> None:
    parser.epilog = _ENGINE_FLAGS
    parser.set_defaults(engine_flags=[])
    parser.add_argument(
        "model", type=text, nargs=models, metavar="MODEL", help="a Hugging Face name or a folder"
    )
    parser.add_argument("--name", type=text, metavar="ALIAS", help="serve the model under this name")
    add_engine(parser, default="vllm")
    add_settings(parser, MeshConfig, "drain_timeout", "stall_timeout")


def _add_keys(parser: Parser) -> None:
    parser.add_argument(
        "--api-key",
        action="append",
        default=[],
        metavar="KEY",
        help="callers' keys, each followed by any of ,tenant=NAME ,priority=batch ,max-requests=N "
        ",tokens-per-minute=N",
    )
    parser.add_argument(
        "--api-key-file",
        metavar="FILE",
        help="the same, one key on each line; it is read again when it changes",
    )
