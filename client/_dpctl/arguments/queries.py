"""The flags of the commands that ask a running mesh, or act on one."""

from dpmesh.client._dpctl.arguments.kinds import (
    Commands,
    add_credentials,
    add_output,
    address,
    command,
    group,
    number,
    text,
)


def add(commands: Commands) -> None:
    verbs = group(commands, "replicas", "list, drain or restart replicas, or read their logs")
    listing = command(verbs, "list", "query:list_replicas", "show each replica's state and load")
    drain = command(verbs, "drain", "operate:drain", "let a replica finish its requests and take no more")
    which = drain.add_mutually_exclusive_group(required=True)
    which.add_argument("id", type=text, metavar="ID", nargs="?")
    which.add_argument("--host", type=text, help="every replica on the host with this name or address")
    summary = "let a shim finish its requests and take no more"
    drain_shim = command(commands, "drain-shim", "operate:drain_shim", summary, uses_mesh=False)
    drain_shim.add_argument("shim", type=address, metavar="HOST:PORT", help="its gRPC port")
    add_credentials(drain_shim)
    for parser in (drain, drain_shim):
        parser.add_argument("--undo", action="store_true", help="let it take requests again")
        parser.add_argument("--wait", action="store_true", help="return only when it is empty")
    restart = command(verbs, "restart", "operate:restart", "drain a replica, and start it again")
    restart.add_argument("--wait", action="store_true", help="return only when it is ready again")
    logs = command(verbs, "logs", "operate:logs", "show a replica's log, from any host")
    logs.add_argument(
        "--tail", type=number(int, 0), default=200, metavar="LINES", help="default: %(default)s"
    )
    logs.add_argument("-f", "--follow", action="store_true", help="keep printing new lines")
    for parser in (restart, logs):
        parser.add_argument("id", type=text, metavar="ID")

    status = command(commands, "status", "query:status", "show whether each model is full")
    for parser in (listing, status):
        add_output(parser)
        parser.add_argument("-w", "--watch", action="store_true", help="print again after each change")

    wait = command(commands, "wait", "query:wait", "wait until replicas are ready")
    wait.add_argument("--ready", type=number(int, 1), default=1, metavar="N", help="default: %(default)s")
    wait.add_argument(
        "--timeout", type=number(float, 0), default=1800, metavar="SECONDS", help="default: %(default)s"
    )
    wait.add_argument("--model", type=text, help="count only this model's replicas")

    generate = command(commands, "generate", "query:generate", "stream one answer")
    generate.add_argument("prompt", type=text, metavar="PROMPT", help="- reads it from standard input")
    generate.add_argument("--model", type=text, help="needed when the mesh serves several")
    generate.add_argument(
        "--chat", action="store_true", help="send it as a user's message, not as text to continue"
    )
    generate.add_argument(
        "--max-tokens", type=number(int, 1, 2**32 - 1), default=256, metavar="N", help="default: %(default)s"
    )
    generate.add_argument("--temperature", type=number(float, 0), metavar="T", help="default: the model's")
    generate.add_argument("--seed", type=number(int, -(2**63), 2**63 - 1), metavar="N")
    generate.add_argument("--api-key", dest="caller_key", metavar="KEY", help="in place of the mesh token")
