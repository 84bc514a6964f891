"""Shell completion: a script for the commands and flags, which asks the mesh for replicas and models."""

import asyncio
import re
from argparse import Action, ArgumentParser, Namespace, _SubParsersAction
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dpmesh._cli.arguments import build
from dpmesh._errors import MeshError, StartError
from dpmesh._net.credentials import Credentials, default_tls, default_token
from dpmesh.client._control import Control

_PATIENCE_S = 5.0
_INERT = re.compile(r"[\w./][\w./:@+-]*", re.ASCII)  # a shell expands what it is offered


async def completion(args: Namespace) -> None:
    if args.names:
        with suppress(MeshError, StartError, TimeoutError, ValueError):  # a Tab must not print an error
            print(*filter(_INERT.fullmatch, await _names(args.scheduler, args.names)), sep="\n")
        return
    import shtab

    root = build()
    for parser, action in _arguments(root):
        if action.metavar == "DIR":
            source = shtab.DIRECTORY
        elif action.metavar == "FILE" or action.type is Path:
            source = shtab.FILE
        elif kind := _kind_of_name(parser, action):
            source = shtab.cmd(f"dpctl completion {args.shell} --names {kind}")
        else:
            continue
        action.complete = source  # type: ignore[attr-defined]
    print(shtab.complete(root, args.shell))


def _arguments(parser: ArgumentParser) -> Iterator[tuple[ArgumentParser, Action]]:
    for action in parser._actions:
        yield parser, action
        if isinstance(action, _SubParsersAction):
            for inner in action.choices.values():
                yield from _arguments(inner)


def _kind_of_name(parser: ArgumentParser, action: Action) -> str | None:
    if action.metavar == "ID" and parser.prog.startswith("dpctl replicas "):
        return "replicas"
    starts_replicas = "--engine" in parser._option_string_actions
    return "models" if action.dest == "model" and not starts_replicas else None


async def _names(scheduler: str, kind: str) -> list[str]:
    credentials = Credentials(default_token(scheduler), default_tls())
    async with Control(scheduler, credentials) as control, asyncio.timeout(_PATIENCE_S):
        if kind == "replicas":
            return [replica.info.id for replica in await control.replicas()]
        return [name for model in await control.status() for name in (model.model, *model.aliases)]
