"""dpctl's command line."""

from argparse import Namespace
from collections.abc import Sequence
from difflib import get_close_matches

from dpmesh.client._dpctl.arguments import queries, servers, simulate
from dpmesh.client._dpctl.arguments.kinds import Parser


def parse(argv: Sequence[str]) -> Namespace:
    args, rest = _build().parse_known_args(argv)
    if args.run in ("up:up", "serve:replica"):
        if rest and rest[0] not in argv[argv.index(args.model) + 1 :]:
            args.parser.error(f"put MODEL before the engine's flags, such as {rest[0]}")
        args.engine_flags = rest
    elif rest:
        close = get_close_matches(rest[0], args.parser._option_string_actions, 1)
        args.parser.error(
            f"unrecognized argument {rest[0]}" + (f"; did you mean {close[0]}?" if close else "")
        )
    return args


def _build() -> Parser:
    root = Parser(prog="dpctl", description="Data-parallel serving for vLLM.", allow_abbrev=False)
    commands = root.add_subparsers(required=True, metavar="COMMAND")
    for group in (servers, queries, simulate):
        group.add(commands)
    return root
