"""The flags of `dpctl explain`."""

from dpmesh._cli.arguments.kinds import Commands, add_output, command
from dpmesh._config.setting import text


def add(commands: Commands) -> None:
    summary = "show where a recent request's time went, and why it got its replica"
    examples = ["dpctl explain 7f3c2a9e41d84b0c9a5e6f1d2b3c4d5e", "dpctl explain order-1234 -o json"]
    parser = command(commands, "explain", "explain:explain", summary, examples=examples)
    parser.add_argument(
        "id", type=text, metavar="REQUEST_ID", help="a reply's x-request-id header, or request_id over gRPC"
    )
    add_output(parser, "text")
