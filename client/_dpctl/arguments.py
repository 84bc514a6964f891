"""dpctl's command line."""

import math
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace, _SubParsersAction
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import NoReturn, TypeVar

from dpmesh._address import DEFAULT_SCHEDULER, Address, default_scheduler
from dpmesh._errors import UsageError
from dpmesh.scheduler._policy import POLICIES
from dpmesh.scheduler._settings import Settings

MAX_REPLICAS_PER_HOST = 256
DRAIN_LIMIT_S = 30.0
_ENGINE_FLAGS = "Any other flag after MODEL goes to the engine: every flag of `vllm serve`, or the sim's own."
N = TypeVar("N", int, float)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def _address(text: str) -> Address:
    try:
        return Address.parse(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def _number(kind: type[N], low: float, high: float = math.inf) -> Callable[[str], N]:
    def number(text: str) -> N:
        if not low <= kind(text) <= high:
            raise ArgumentTypeError(
                f"must be at least {low}" + (f" and at most {high}" if high < math.inf else "")
            )
        return kind(text)

    return number


def _text(text: str) -> str:
    if not text or any("\ud800" <= char <= "\udfff" for char in text):
        raise ArgumentTypeError("must be UTF-8 text, and not empty")
    return text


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


def _command(commands: "_SubParsersAction[_Parser]", name: str, run: str, summary: str) -> _Parser:
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    serves = run.startswith(("up:", "serve:"))
    parser.set_defaults(run=run, parser=parser, serves=serves)
    if serves:
        parser.add_argument("--insecure", action="store_true", help="allow listening beyond loopback")
    if name not in ("up", "scheduler"):
        parser.add_argument(
            "--scheduler",
            type=_address,
            default=default_scheduler(),
            metavar="HOST:PORT",
            help=f"default: DPCTL_SCHEDULER, or {DEFAULT_SCHEDULER}",
        )
    return parser


def _build() -> _Parser:
    root = _Parser(prog="dpctl", description="Data-parallel serving for vLLM.", allow_abbrev=False)
    commands = root.add_subparsers(required=True, metavar="COMMAND")
    _add_servers(commands)
    _add_queries(commands)
    return root


def _add_servers(commands: "_SubParsersAction[_Parser]") -> None:
    up = _command(commands, "up", "up:up", "start a scheduler, a shim and a replica on each GPU")
    scheduler = _command(commands, "scheduler", "serve:scheduler", "run the scheduler alone")
    replica = _command(commands, "replica", "serve:replica", "run one replica alone")
    shim = _command(commands, "shim", "serve:shim", "run the OpenAI-compatible shim alone")

    for parser in (up, replica):
        parser.epilog = _ENGINE_FLAGS
        parser.add_argument("model", type=_text, metavar="MODEL", help="a Hugging Face name or a folder")
        parser.add_argument("--name", type=_text, metavar="ALIAS", help="serve the model under this name")
        parser.add_argument(
            "--engine",
            choices=["vllm", "sim"],
            default="vllm",
            help="sim makes up its tokens and needs no GPU",
        )
    up.add_argument(
        "--replicas",
        type=_number(int, 1, MAX_REPLICAS_PER_HOST),
        metavar="N",
        help="default: as many as the GPUs hold, or 1 without GPUs",
    )
    up.add_argument(
        "--gpus", metavar="LIST", help="indices or UUIDs, such as 0,1; default: all that are visible"
    )
    up.add_argument(
        "--join", type=_address, metavar="HOST:PORT", help="start only replicas, for that scheduler"
    )
    up.add_argument("--log-dir", metavar="DIR", help="default: a new temporary folder")

    for parser in (up, scheduler):
        parser.add_argument(
            "--listen",
            type=_address,
            default=DEFAULT_SCHEDULER,
            metavar="HOST:PORT",
            help="the scheduler's address (default: %(default)s)",
        )
        parser.add_argument(
            "--policy", choices=POLICIES, default=Settings.policy, help="default: %(default)s"
        )
        parser.add_argument(
            "--max-queue",
            type=_number(int, 0, 1_000_000),
            default=Settings.max_queue,
            metavar="N",
            help="requests that may wait for each model (default: %(default)s)",
        )

    port = _number(int, 0, 65535)
    for parser in (up, shim):
        parser.add_argument("--host", default="127.0.0.1", help="the shim's interface (default: %(default)s)")
        parser.add_argument(
            "--port", type=port, default=8000, help="HTTP (default: %(default)s; 0: any free)"
        )
        parser.add_argument(
            "--grpc-port", type=port, default=7071, metavar="PORT", help="default: %(default)s"
        )

    replica.add_argument(
        "--listen",
        type=_address,
        metavar="HOST:PORT",
        help="default: any free port, on the interface that reaches the scheduler",
    )
    replica.add_argument(
        "--advertise",
        type=_address,
        metavar="HOST:PORT",
        help="where clients reach it, if not where it listens",
    )
    replica.add_argument("--replica-id", help=SUPPRESS)  # how a supervisor keeps the id across restarts


def _add_queries(commands: "_SubParsersAction[_Parser]") -> None:
    replicas = commands.add_parser("replicas", help="list or drain replicas", allow_abbrev=False)
    verbs = replicas.add_subparsers(required=True, metavar="VERB")
    listing = _command(verbs, "list", "query:list_replicas", "show each replica's state and load")
    drain = _command(verbs, "drain", "query:drain", "let a replica finish its requests and take no more")
    drain.add_argument("id", type=_text, metavar="ID")
    drain.add_argument("--undo", action="store_true", help="let it take requests again")

    status = _command(commands, "status", "query:status", "show whether each model is full")
    for parser in (listing, status):
        parser.add_argument("-o", "--output", choices=["table", "json"], default="table")
        parser.add_argument("-w", "--watch", action="store_true", help="print again after each change")

    wait = _command(commands, "wait", "query:wait", "wait until replicas are ready")
    wait.add_argument("--ready", type=_number(int, 1), default=1, metavar="N", help="default: %(default)s")
    wait.add_argument(
        "--timeout", type=_number(float, 0), default=1800, metavar="SECONDS", help="default: %(default)s"
    )
    wait.add_argument("--model", type=_text, help="count only this model's replicas")

    generate = _command(commands, "generate", "query:generate", "stream one answer")
    generate.add_argument("prompt", type=_text, metavar="PROMPT", help="- reads it from standard input")
    generate.add_argument("--model", type=_text, help="needed when the mesh serves several")
    generate.add_argument(
        "--chat", action="store_true", help="send it as a user's message, not as text to continue"
    )
    generate.add_argument(
        "--max-tokens", type=_number(int, 1, 2**32 - 1), default=256, metavar="N", help="default: %(default)s"
    )
    generate.add_argument("--temperature", type=_number(float, 0), metavar="T", help="default: the model's")
    generate.add_argument("--seed", type=_number(int, -(2**63), 2**63 - 1), metavar="N")
