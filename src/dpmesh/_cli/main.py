"""Runs one command, and turns signals and errors into exit codes."""

import asyncio
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Coroutine
from importlib import import_module
from typing import Any

# Read on import. gRPC's own log repeats our errors, at length.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import uvloop

from dpmesh._cli.arguments import parse
from dpmesh._errors import ERROR_PREFIX, MeshError, StartError, one_line

_INTERRUPTED = 130


def main() -> None:
    try:
        sys.exit(_run(sys.argv[1:]))
    except (StartError, MeshError) as error:
        print(f"{ERROR_PREFIX}{one_line(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, StartError) else 1)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:  # as after `dpctl ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)


def _run(argv: list[str]) -> int:
    try:
        args = parse(argv)
        module, function = args.run.split(":")
        command = getattr(import_module(f"{__package__}.commands.{module}"), function)
        return uvloop.run(_until_signal(command, args))
    finally:
        print(end="", flush=True)  # at exit, it would be too late to catch a closed pipe


async def _until_signal(command: Callable[[Namespace], Coroutine[Any, Any, None]], args: Namespace) -> int:
    """Each signal cancels the command: the first starts a clean stop, and the next one cuts it short."""
    task = asyncio.create_task(command(args))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        await task
    except asyncio.CancelledError:
        return 0 if args.serves else _INTERRUPTED
    return 0
