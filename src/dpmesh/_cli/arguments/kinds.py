"""The pieces that commands are declared with: the parser, and the flags that many of them share."""

import os
from argparse import Action, ArgumentParser, _SubParsersAction
from collections.abc import Iterable, Sequence
from typing import NoReturn, TypeAlias

from dpmesh._config.mesh import MeshConfig, schedulers
from dpmesh._config.setting import add_settings, text
from dpmesh._errors import UsageError
from dpmesh._net.address import DEFAULT_SCHEDULER, default_scheduler

Commands: TypeAlias = "_SubParsersAction[Parser]"


class Parser(ArgumentParser):
    """An argument parser that shows examples in its help, and raises UsageError."""

    examples: Sequence[str] = ()

    def format_help(self) -> str:
        """The usage line has only what must be given, since every flag is listed below it."""
        needed = [action for action in self._actions if action.required or not action.option_strings]
        brief = self._get_formatter()
        brief.add_usage(None, needed, [], prefix="")
        self.usage = f"{brief.format_help().strip()} [FLAGS]"
        examples = "".join(f"  {example}\n" for example in self.examples)
        return super().format_help() + (examples and f"\nexamples:\n{examples}")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")

    def _check_value(self, action: Action, value: str) -> None:
        if isinstance(action, _SubParsersAction) and value not in action.choices:
            self.error(f"unknown command {value!r}{suggestion(value, action.choices)}")
        super()._check_value(action, value)


def suggestion(word: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    return "".join(f"; did you mean {close}?" for close in get_close_matches(word, known, 1))


def weights(given: str) -> str:
    """A name on the Hub, or a folder. A path is made absolute, since a replica has another working folder."""
    is_path = text(given).startswith((".", "~")) or os.path.exists(given)
    return os.path.abspath(os.path.expanduser(given)) if is_path else given


def group(commands: Commands, name: str, summary: str) -> Commands:
    """A command such as `replicas`, whose verbs are declared with `command`."""
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    return parser.add_subparsers(required=True, title="verbs")


def command(
    commands: Commands, name: str, run: str, summary: str, *examples: str, uses_mesh: bool = True
) -> Parser:
    """`run` is "module:function", imported from dpctl's package only when the command is given."""
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.examples = examples
    serves = run.startswith(("serve:", "ray:up"))
    parser.set_defaults(run=run, parser=parser, serves=serves)
    if serves:
        add_settings(parser, MeshConfig, "insecure")
    if uses_mesh:
        parser.add_argument(
            "--scheduler",
            type=schedulers,
            default=default_scheduler(),
            metavar="HOST:PORT",
            help=f"standbys follow, with commas (default: DPCTL_SCHEDULER, or {DEFAULT_SCHEDULER})",
        )
    if uses_mesh or serves:
        add_credentials(parser)
    return parser


def add_output(parser: Parser, plain: str = "table") -> None:
    parser.add_argument("-o", "--output", choices=[plain, "json"], default=plain, help=f"default: {plain}")


def add_credentials(parser: Parser) -> None:
    flags = parser.add_argument_group("credentials", "DPCTL_TLS_CA and its like set the --tls flags too.")
    flags.add_argument("--token-file", metavar="FILE", help="holds the mesh token; default: DPCTL_TOKEN")
    flags.add_argument("--tls-ca", metavar="FILE", help="use TLS, and trust this authority")
    flags.add_argument("--tls-cert", metavar="FILE", help="this process's certificate")
    flags.add_argument("--tls-key", metavar="FILE", help="its private key")
    flags.add_argument(
        "--tls-name", metavar="NAME", help="the name in servers' certificates, if not their host"
    )
    flags.add_argument("--tls-mutual", action="store_true", help="as a server, require clients' certificates")
