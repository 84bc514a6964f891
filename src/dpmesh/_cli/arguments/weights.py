"""The flags of the commands that pause a model or change its weights."""

from dpmesh._cli.arguments.kinds import Commands, Parser, add_output, command, group, weights
from dpmesh._config.setting import text


def add(commands: Commands) -> None:
    verbs = group(commands, "weights", "load new weights with no restart, or show their version")
    summary = "have every replica of a model load new weights"
    update = _command(verbs, "update", summary, "dpctl weights update Qwen/Qwen3-8B /checkpoints/step-40")
    update.add_argument(
        "source", type=weights, metavar="PATH", help="a folder on the replicas' hosts, or a Hugging Face name"
    )
    _command(verbs, "show", "show a model's version, and who has it", "dpctl weights show Qwen/Qwen3-8B")
    summary = "stop a model's engines, while new requests wait"
    pause = _command(commands, "pause", summary, "dpctl pause Qwen/Qwen3-8B --mode keep")
    _command(commands, "resume", "let a paused model serve again", "dpctl resume Qwen/Qwen3-8B")
    sleep = _command(
        commands, "sleep", "pause a model, and free its GPUs' memory", "dpctl sleep Qwen/Qwen3-8B"
    )
    sleep.add_argument(
        "--level",
        type=int,
        choices=(1, 2),
        default=1,
        help="2 drops the weights, and 1 keeps them in host memory",
    )
    _command(commands, "wake", "let a sleeping model serve again", "dpctl wake Qwen/Qwen3-8B")
    for parser in (update, pause, sleep):
        parser.add_argument(
            "--mode",
            choices=("wait", "abort", "keep"),
            help="running requests finish first (the default), end at once, or go on afterwards",
        )


def _command(commands: Commands, name: str, summary: str, example: str) -> Parser:
    parser = command(commands, name, f"loaded.weights:{name}", summary, example)
    explained = "the name that it is served under; needed when the mesh serves several"
    parser.add_argument("model", type=text, nargs="?", metavar="MODEL", help=explained)
    add_output(parser, "text")
    return parser
