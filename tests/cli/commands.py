"""dpctl's commands, run on the test's own event loop or only parsed."""

import shlex
from argparse import _SubParsersAction
from importlib import import_module

from dpmesh._cli.arguments import build, parse


async def run(*words):
    args = parse(list(map(str, words)))
    module, function = args.run.split(":")
    await getattr(import_module(f"dpmesh._cli.commands.{module}"), function)(args)


def parsers(parser=None):
    """Each command and group of commands, by its words, such as "dpctl replicas list"."""
    parser = parser or build()
    found = {parser.prog: parser}
    for action in parser._actions:
        if isinstance(action, _SubParsersAction):
            for inner in action.choices.values():
                found |= parsers(inner)
    return found


def calls(line):
    """The words after each `dpctl` in a line of shell, up to the next pipe, redirection or comment."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    found, words = [], None
    for word in lexer:
        if word and not word.strip(lexer.punctuation_chars):
            words = None
        elif words is not None:
            words.append(word)
        elif word == "dpctl":
            found.append(words := [])
    return found


def check(words):
    """The real parser must accept the words. Returns what it makes of them, or None after `--help`."""
    try:
        args, rest = build().parse_known_args(words)
        if (getattr(args, "file", None) or getattr(args, "profile", None)) and not rest:
            return args  # the mesh file or the profile is not here to read
        return parse(words)
    except SystemExit as exit:
        assert exit.code == 0  # noqa: PT017
        return None
