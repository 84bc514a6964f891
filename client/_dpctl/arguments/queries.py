"""The flags of the commands that ask a running mesh."""

from dpmesh.client._dpctl.arguments.kinds import Commands, command, number, text


def add(commands: Commands) -> None:
    replicas = commands.add_parser("replicas", help="list or drain replicas", allow_abbrev=False)
    verbs = replicas.add_subparsers(required=True, metavar="VERB")
    listing = command(verbs, "list", "query:list_replicas", "show each replica's state and load")
    drain = command(verbs, "drain", "query:drain", "let a replica finish its requests and take no more")
    drain.add_argument("id", type=text, metavar="ID")
    drain.add_argument("--undo", action="store_true", help="let it take requests again")

    status = command(commands, "status", "query:status", "show whether each model is full")
    for parser in (listing, status):
        parser.add_argument("-o", "--output", choices=["table", "json"], default="table")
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
