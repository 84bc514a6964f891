"""The flags of the commands that change a running model: scale, slo and rollout."""

from dpmesh._cli.arguments.kinds import Commands, add_output, command, weights
from dpmesh._config.model import ModelConfig
from dpmesh._config.setting import add_settings, number, text
from dpmesh._config.slo import SloSettings
from dpmesh._limits import MAX_REPLICAS, MAX_WAIT_S, READY_TIMEOUT_S


def add(commands: Commands) -> None:
    scale = command(
        commands,
        "scale",
        "scaling:scale",
        "set how many replicas a model has, or let its load decide",
        "dpctl scale Qwen/Qwen3-8B 4 --wait",
        "dpctl scale Qwen/Qwen3-8B --min-replicas 0 --max-replicas 8",
        "dpctl scale Qwen/Qwen3-8B -o json  # only show the counts",
    )
    slo = command(
        commands,
        "slo",
        "scaling:slo",
        "show a model's latency objective and its attainment, or change it",
        "dpctl slo Qwen/Qwen3-8B",
        "dpctl slo Qwen/Qwen3-8B --ttft 2 --tpot 40ms --slo-share 0.99",
        "dpctl slo Qwen/Qwen3-8B --tpot auto  # scale it to the engine again",
    )
    rollout = command(
        commands,
        "rollout",
        "scaling:rollout",
        "give a model new weights or flags, one replica at a time",
        "dpctl rollout Qwen/Qwen3-8B --weights /models/qwen3-tuned",
        "dpctl rollout Qwen/Qwen3-8B --max-model-len 16384 --without enforce-eager",
        "dpctl rollout Qwen/Qwen3-8B --status -o json",
    )
    for parser in (scale, slo, rollout):
        parser.add_argument("model", type=text, metavar="MODEL", help="the name that it is served under")

    scale.add_argument(
        "replicas",
        type=number(int, 0, MAX_REPLICAS),
        nargs="?",
        metavar="N",
        help="a fixed count, on all hosts",
    )
    for bound in add_settings(scale, ModelConfig, "min_replicas", "max_replicas", "scale_down_after"):
        bound.help = f"{str(bound.help).partition(' (default')[0]} (default: as it is)"
    scale.add_argument("--reset", action="store_true", help="go back to the counts that `up` was given")
    scale.add_argument("--wait", action="store_true", help="return only when exactly that many are ready")
    add_output(scale)

    slo.epilog = "What is not given stays as it is. The value auto stands for a flag's default."
    add_settings(slo, SloSettings)
    slo.add_argument("--reset", action="store_true", help="go back to what the mesh was started with")
    add_output(slo)

    rollout.epilog = "Any other flag after MODEL goes to the engine, in place of one with the same name."
    rollout.set_defaults(engine_flags=[])
    rollout.add_argument(
        "--weights", type=weights, metavar="MODEL", help="a Hugging Face name, or a folder on each host"
    )
    rollout.add_argument(
        "--without",
        type=lambda name: f"--{text(name).lstrip('-')}",
        action="append",
        default=[],
        metavar="FLAG",
        help="leave out this flag of the engine's, named without dashes; may be repeated",
    )
    rollout.add_argument(
        "--ready-timeout",
        type=number(float, 1, MAX_WAIT_S),
        metavar="SECONDS",
        help=f"roll back if a replica takes longer to become ready (default: {READY_TIMEOUT_S:g})",
    )
    rollout.add_argument("--no-wait", action="store_true", help="return once it has begun")
    which = rollout.add_mutually_exclusive_group()
    which.add_argument(
        "--reset", action="store_true", help="start from what `up` was given, not from earlier rollouts"
    )
    which.add_argument(
        "--restart", action="store_true", help="replace the replicas even with nothing changed"
    )
    which.add_argument("--abort", action="store_true", help="roll back the one that is under way")
    which.add_argument("--status", action="store_true", help="only follow or show the latest one")
    add_output(rollout, "text")
