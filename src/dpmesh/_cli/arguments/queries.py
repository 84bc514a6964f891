"""The flags of the commands that ask a running mesh, or act on one."""

from dpmesh._cli.arguments.kinds import Commands, Parser, add_credentials, add_output, command, group
from dpmesh._config.mesh import address
from dpmesh._config.setting import number, text
from dpmesh._config.shim import ShimSettings
from dpmesh._net.address import Address


def add(commands: Commands) -> None:
    verbs = group(commands, "replicas", "list, drain or restart replicas, or read their logs")
    for add_verb in (_list, _drain, _restart, _logs):
        add_verb(verbs)
    for add_command in (_status, _top, _explain, _wait, _generate, _drain_shim, _usage):
        add_command(commands)


def _add_watch(parser: Parser) -> None:
    add_output(parser)
    parser.add_argument("-w", "--watch", action="store_true", help="print again after each change")


def _add_drain(parser: Parser) -> None:
    parser.add_argument("--undo", action="store_true", help="let it take requests again")
    parser.add_argument("--wait", action="store_true", help="return only when it is empty")
    add_output(parser, "text")


def _add_id(parser: Parser) -> None:
    parser.add_argument("id", type=text, metavar="ID", help="from `dpctl replicas list`")


def _list(verbs: Commands) -> None:
    summary = "show each replica's state and load"
    examples = ["dpctl replicas list", "dpctl replicas list -o json --watch  # a line for each change"]
    _add_watch(command(verbs, "list", "query:list_replicas", summary, *examples))


def _drain(verbs: Commands) -> None:
    summary = "let a replica finish its requests and take no more"
    examples = ["dpctl replicas drain gpu1-3fa2 --wait", "dpctl replicas drain --host gpu1 --now"]
    parser = command(verbs, "drain", "operate:drain", summary, *examples)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("id", type=text, metavar="ID", nargs="?", help="from `dpctl replicas list`")
    which.add_argument("--host", type=text, help="every replica on the host with this name or address")
    parser.add_argument("--now", action="store_true", help="move its requests to other replicas")
    _add_drain(parser)


def _restart(verbs: Commands) -> None:
    summary = "drain a replica, and start it again"
    examples = ["dpctl replicas restart gpu1-3fa2 --wait"]
    parser = command(verbs, "restart", "operate:restart", summary, *examples)
    _add_id(parser)
    parser.add_argument("--wait", action="store_true", help="return only when it is ready again")
    add_output(parser, "text")


def _logs(verbs: Commands) -> None:
    summary = "show a replica's log, from any host"
    examples = ["dpctl replicas logs gpu1-3fa2 --tail 20 --follow"]
    parser = command(verbs, "logs", "operate:logs", summary, *examples)
    _add_id(parser)
    parser.add_argument(
        "--tail", type=number(int, 0), default=200, metavar="LINES", help="default: %(default)s"
    )
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing new lines")


def _status(commands: Commands) -> None:
    summary = "show whether each model is full"
    examples = ["dpctl status --watch", "dpctl status -o json"]
    _add_watch(command(commands, "status", "query:status", summary, *examples))


def _top(commands: Commands) -> None:
    examples = ["dpctl top", "dpctl top --once  # every replica, for a bug report", "dpctl top -o json"]
    top = command(commands, "top", "top:top", "watch each replica, the queue and recent events", *examples)
    top.add_argument("--once", action="store_true", help="print it and exit, as it does in a pipe or as JSON")
    add_output(top)


def _explain(commands: Commands) -> None:
    summary = "show where a recent request's time went, and why it got its replica"
    examples = ["dpctl explain 7f3c2a9e41d84b0c9a5e6f1d2b3c4d5e", "dpctl explain order-1234 -o json"]
    parser = command(commands, "explain", "explain:explain", summary, *examples)
    parser.add_argument(
        "id", type=text, metavar="REQUEST_ID", help="a reply's x-request-id header, or request_id over gRPC"
    )
    add_output(parser, "text")


def _wait(commands: Commands) -> None:
    examples = ["dpctl wait --ready 8 --timeout 600  # exits with 1 if they are not"]
    parser = command(commands, "wait", "query:wait", "wait until replicas are ready", *examples)
    parser.add_argument("--ready", type=number(int, 1), default=1, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--timeout", type=number(float, 0), default=1800, metavar="SECONDS", help="default: %(default)s"
    )
    parser.add_argument("--model", type=text, help="count only this model's replicas")
    add_output(parser, "text")


def _generate(commands: Commands) -> None:
    examples = [
        "dpctl generate --chat 'Why is the sky blue?'",
        "dpctl generate 'Once upon a time' -o json  # with the request's id and its usage",
    ]
    parser = command(commands, "generate", "query:generate", "stream one answer", *examples)
    parser.add_argument("prompt", type=text, metavar="PROMPT", help="- reads it from standard input")
    parser.add_argument("--model", type=text, help="needed when the mesh serves several")
    parser.add_argument(
        "--chat", action="store_true", help="send it as a user's message, not as text to continue"
    )
    parser.add_argument(
        "--max-tokens", type=number(int, 1, 2**32 - 1), default=256, metavar="N", help="default: %(default)s"
    )
    parser.add_argument("--temperature", type=number(float, 0), metavar="T", help="default: the model's")
    parser.add_argument("--seed", type=number(int, -(2**63), 2**63 - 1), metavar="N")
    parser.add_argument("--api-key", dest="caller_key", metavar="KEY", help="in place of the mesh token")
    add_output(parser, "text")


def _drain_shim(commands: Commands) -> None:
    summary = "let a shim finish its requests and take no more"
    examples = ["dpctl drain-shim 127.0.0.1:7071 --wait"]
    parser = command(commands, "drain-shim", "operate:drain_shim", summary, *examples, uses_mesh=False)
    parser.add_argument("shim", type=address, metavar="HOST:PORT", help="its gRPC port")
    add_credentials(parser)
    _add_drain(parser)


def _usage(commands: Commands) -> None:
    summary = "show the requests and tokens of each tenant"
    examples = ["dpctl usage", "dpctl usage 10.0.0.1:7071 10.0.0.2:7071 -o json"]
    parser = command(commands, "usage", "operate:usage", summary, *examples)
    parser.epilog = "The scheduler is not asked. Its address only finds a token that `dpctl up` made."
    own = Address(ShimSettings.host, ShimSettings.grpc_port)
    explained = f"the gRPC port of each shim to add up (default: {own})"
    parser.add_argument("shims", type=address, nargs="*", default=[own], metavar="HOST:PORT", help=explained)
    add_output(parser)
