"""The flags of `dpctl top`."""

from dpmesh._cli.arguments.kinds import Commands, add_output, command


def add(commands: Commands) -> None:
    top = command(
        commands,
        "top",
        "top:top",
        "watch each replica, the queue and recent events",
        examples=["dpctl top", "dpctl top --once  # every replica, for a bug report", "dpctl top -o json"],
    )
    top.add_argument("--once", action="store_true", help="print it and exit, as it does in a pipe or as JSON")
    add_output(top)
