"""dpctl's command line. Each module here that has `add(commands)` declares some of the commands."""

import sys
from argparse import Namespace, _SubParsersAction
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from dpmesh._cli.arguments.kinds import Parser, suggestion
from dpmesh._cli.arguments.root import Root
from dpmesh._cli.arguments.vllm_serve import respelt
from dpmesh._config.model import ModelConfig
from dpmesh._config.setting import flag_name, settings_of
from dpmesh._errors import UsageError


def parse(argv: Sequence[str]) -> Namespace:
    if not argv:
        print(build().format_help(), file=sys.stderr)
        raise UsageError("give a COMMAND")
    if argv[0] == "help":
        argv = [*argv[1:], "--help"]
    elif argv[0] == "version":
        argv = ["--version"]
    root = build(only=argv[0])
    if argv[0].startswith("-") and argv[0] not in root._option_string_actions:
        root.error(f"give the command first, and {argv[0].partition('=')[0]} after it")
    argv = _respelt(argv, root)
    args, rest = root.parse_known_args(argv)
    if args.run in ("serve:up", "ray:up") and args.file:
        return _with_mesh_file(root, argv, args, rest)
    if args.run == "verify:verify" and (args.file or not args.model):
        args.parser.error("give one MODEL with its flags; verify takes no mesh file")
    if args.run == "simulate:simulate" and args.profile:  # its values become the defaults
        from dpmesh._cli.arguments.simulate import profile_defaults

        args.parser.set_defaults(**profile_defaults(args))
        args, rest = root.parse_known_args(argv)
    if args.run == "batch:batch" and (args.model or not rest):
        if rest and (not rest[0].startswith("-") or args.input not in map(Path, argv[: argv.index(rest[0])])):
            args.parser.error(f"give one INPUT, before the engine's flags; {rest[0]} is out of place")
        args.engine_flags = rest
    elif hasattr(args, "engine_flags"):
        if not args.model:
            args.parser.error("give a MODEL, or a mesh file with -f")
        if rest and rest[0] not in argv[argv.index(args.model) + 1 :]:
            args.parser.error(f"put MODEL before the engine's flags, such as {rest[0]}")
        args.engine_flags = rest
    elif rest:
        args.parser.error(
            f"unrecognized argument {rest[0]}{suggestion(rest[0], args.parser._option_string_actions)}"
        )
    return args


def _respelt(argv: Sequence[str], root: Root) -> Sequence[str]:
    parser, depth = root.commands.choices.get(argv[0]), 1
    if parser and list(argv[:2]) == ["ray", "up"]:
        (verbs,) = (action for action in parser._actions if isinstance(action, _SubParsersAction))
        parser, depth = verbs.choices["up"], 2
    if parser and str(parser.get_default("run")).startswith(("serve:", "ray:up", "verify:")):
        return [*argv[:depth], *respelt(argv[depth:], parser)]
    return argv


def _with_mesh_file(root: Parser, argv: Sequence[str], args: Namespace, rest: list[str]) -> Namespace:
    """Parses again. The file's settings become the defaults, so that a flag overrides them."""
    from dpmesh._cli import mesh_file

    given = [flag_name(key) for key in ("name", *settings_of(ModelConfig)) if getattr(args, key) is not None]
    if stray := [*rest, *given, *filter(None, [args.model])]:
        args.parser.error(
            f"with -f, each model and its settings go in the file, so {stray[0]} cannot be given"
        )
    args.parser.set_defaults(**mesh_file.read(args.file, args.parser._actions, args.engine))
    return root.parse_args(argv)


def build(only: str = "") -> Root:
    """Stops once the command `only` is declared, since the others' imports would slow its start."""
    root = Root()
    for name in sorted((found.name for found in iter_modules(__path__)), key=lambda name: name != "queries"):
        if add := getattr(import_module(f"{__name__}.{name}"), "add", None):
            add(root.commands)
        if only in root.commands.choices:
            break
    return root
