"""The parser of `dpctl` itself, with its --help and --version."""

from argparse import _VersionAction
from typing import Any

from dpmesh._cli.arguments.kinds import Commands, Parser

_OTHER = "Other"
_SECTIONS = {
    "Serve": ("up", "attach", "ray"),
    "Use": ("generate", "batch", "wait"),
    "Look": ("status", "top", "replicas", "events", "explain", "usage", "doctor"),
    "Change": (
        "scale",
        "slo",
        "rollout",
        "lora",
        "weights",
        "pause",
        "resume",
        "sleep",
        "wake",
        "drain-shim",
    ),
    "Run one part alone": ("scheduler", "shim", "replica"),
    _OTHER: ("verify", "simulate", "completion"),
}
_HELP = """\
usage: dpctl COMMAND [FLAGS]

Data-parallel serving for vLLM: one API in front of a replica on every GPU.

{commands}
Examples:
{examples}
`dpctl COMMAND --help` gives a command's flags, and `dpctl --version` the version.
Commands find the mesh by --scheduler or DPCTL_SCHEDULER.
"""


class _Version(_VersionAction):
    """The --version flag, which looks the version up only when it is given."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        from importlib.metadata import version  # slow to import

        self.version = f"dpctl {version('dpmesh')}"
        super().__call__(*args, **kwargs)


class Root(Parser):
    """The parser of `dpctl` itself, whose help lists the commands in sections."""

    examples = ("dpctl up Qwen/Qwen3-8B", "dpctl generate --chat 'Why is the sky blue?'")

    def __init__(self) -> None:
        super().__init__(prog="dpctl", allow_abbrev=False)
        self.add_argument("--version", action=_Version, help="show the version and exit")
        self.commands: Commands = self.add_subparsers(required=True, metavar="COMMAND", parser_class=Parser)

    def format_help(self) -> str:
        left = {name: parser.description for name, parser in self.commands.choices.items()}
        width = max(map(len, left)) + 2
        sections = []
        for heading, names in _SECTIONS.items():
            listed = dict.fromkeys([*names, *left] if heading == _OTHER else names)
            lines = [f"  {name:{width}}{left.pop(name)}\n" for name in listed if name in left]
            sections.append(f"{heading}:\n{''.join(lines)}")
        examples = "".join(f"  {example}\n" for example in self.examples)
        return _HELP.format(commands="\n".join(sections), examples=examples)
