"""The flags of `dpctl ray up` and `down`."""

import json
from argparse import SUPPRESS, ArgumentTypeError

from dpmesh._cli.arguments.kinds import Commands, Parser, add_output, command, group, number, text
from dpmesh._cli.arguments.servers import add_up

_MAX_AMOUNT = 10**15
_MIN_AMOUNT = 0.0001  # the finest that Ray counts


def _resources(given: str) -> dict[str, float]:
    try:
        found = json.loads(given)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise ArgumentTypeError("""must be a JSON object, such as '{"accelerator_type:H100": 0.001}'""")
    for name, amount in found.items():
        if name in ("", "bundle") or not name.isprintable():
            raise ArgumentTypeError(f"{name[:100]!r} is not the name of a resource")
        if type(amount) not in (int, float) or not (
            _MIN_AMOUNT <= amount < 1 or (0 <= amount <= _MAX_AMOUNT and not amount % 1)
        ):
            raise ArgumentTypeError(
                f"{name[:100]} must be a whole number, or a fraction from {_MIN_AMOUNT} to 1"
            )
    return found


def add_address(parser: Parser, summary: str) -> None:
    parser.add_argument("--ray-address", type=text, metavar="HOST:PORT", help=summary)


def add_resources(parser: Parser) -> None:
    parser.add_argument(
        "--ray-resources",
        type=_resources,
        metavar="JSON",
        help='what else to ask Ray for, on each node of a replica, such as {"CPU": 8}; "GPU" overrides',
    )


def add(commands: Commands) -> None:
    verbs = group(commands, "ray", "serve on a Ray cluster, even one that has no GPUs yet")
    up = command(
        verbs,
        "up",
        "ray:up",
        "start a scheduler and a shim here, and replicas wherever Ray finds or adds GPUs",
        examples=["dpctl ray up Qwen/Qwen3-8B --min-replicas 0 --max-replicas 8"],
        uses_mesh=False,
    )
    down = command(
        verbs,
        "down",
        "ray:down",
        "stop a `dpctl ray up` once its requests finish, from any node",
        examples=["dpctl ray down", "dpctl ray down Qwen/Qwen3-8B  # when there are several"],
        uses_mesh=False,
    )
    add_up(up)
    flags = up._option_string_actions
    flags["--gpus"].help = flags["--advertise"].help = SUPPRESS  # known, so that they are refused by name
    flags["--replicas"].help = "default: as many as the cluster's free GPUs hold, and at least 1"
    flags["--listen"].default = None
    flags["--listen"].help = "the scheduler's address, which every node must reach (default: 0.0.0.0:7070)"
    up.add_argument("--private", dest="run", action="store_const", const="ray:private", help=SUPPRESS)
    for parser in (up, down):
        add_address(parser, "the cluster's head; default: RAY_ADDRESS, or the cluster that this node is in")
    add_resources(up)

    down.add_argument("model", type=text, nargs="?", metavar="MODEL", help="stop those that serve this model")
    down.add_argument(
        "--timeout", type=number(float, 0), default=600, metavar="SECONDS", help="default: %(default)s"
    )
    add_output(down, "text")
