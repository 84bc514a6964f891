"""The commands that ask a running mesh."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import aclosing

from dpmesh._cli import access, tables
from dpmesh._errors import MeshError, StartError, UsageError, printable
from dpmesh._lifecycle import DOZING, FAILED, READY
from dpmesh.client._control import Control
from dpmesh.client._health import Sight, judge
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.inference_pb2 import FinishReason, GenerateResponse

_RECONNECT_PAUSE_S = 0.1


async def list_replicas(args: Namespace) -> None:
    async with access.control(args) as client:
        if not args.watch:
            return tables.show_replicas(await client.replicas(), args.output)
        async for replicas in client.watch_replicas():
            tables.show_replicas(replicas, args.output, watching=True)


async def status(args: Namespace) -> None:
    async with access.control(args) as client:
        if not args.watch:
            return await _show_status(client, await client.status(), args)
        async for models in client.watch_status():
            await _show_status(client, models, args)


async def _show_status(client: Control, models: list[fleet.ModelStatus], args: Namespace) -> None:
    try:
        sight = Sight(await client.overview())
    except MeshError as error:  # an API key may see the models, and not the replicas
        sight = Sight(None, error.message if error.retryable else "only the mesh token shows the health")
    tables.show_status(models, judge(sight), args.output, watching=args.watch)


async def wait(args: Namespace) -> None:
    waiting_for = f"no scheduler answers at {args.scheduler}"
    try:
        async with access.control(args) as client, asyncio.timeout(args.timeout):
            while True:
                try:
                    async with aclosing(client.watch_replicas(model=args.model or "")) as updates:
                        async for replicas in updates:
                            ready = _count_ready(replicas, args.ready)
                            waiting_for = f"{ready} of {args.ready} replica(s) ready"
                            if ready >= args.ready:
                                text = f"{ready} replica(s) ready"
                                return tables.report_replicas(replicas, text, args.output)
                except MeshError as error:
                    if not error.retryable:
                        raise
                    if waiting_for != error.message and sys.stderr.isatty():
                        print(f"Waiting for a scheduler at {args.scheduler}", file=sys.stderr)
                    waiting_for = error.message
                    await asyncio.sleep(_RECONNECT_PAUSE_S)
    except TimeoutError:
        raise StartError(f"timed out after {args.timeout:g} s: {waiting_for}") from None


def _count_ready(replicas: list[fleet.ReplicaStatus], wanted: int) -> int:
    """Raises if failures have put `wanted` out of reach."""
    failed = [replica for replica in replicas if replica.state == FAILED]
    if failed and len(replicas) - len(failed) < wanted:
        cause, _, last_lines = failed[0].last_error.partition("\n")
        print(printable(last_lines), file=sys.stderr)
        raise StartError(f"replica {failed[0].info.id} failed: {cause}")
    return sum(replica.state in (READY, DOZING) for replica in replicas)


async def generate(args: Namespace) -> None:
    prompt = _read_prompt() if args.prompt == "-" else args.prompt
    options = {
        "model": args.model or "",
        "max_tokens": args.max_tokens,
        "temperature": args.temperature,
        "seed": args.seed,
    }
    # A model's output must not drive the terminal. A pipe gets it exactly.
    shown = printable if sys.stdout.isatty() else str
    async with access.client(args) as client:
        messages = [{"role": "user", "content": prompt}]
        stream = client.chat(messages, **options) if args.chat else client.generate(prompt, **options)
        async with aclosing(stream):
            if args.output == "json":
                return tables.show_json(await _whole_answer(stream))
            async for response in stream:
                print(shown("".join(output.text for output in response.outputs)), end="", flush=True)
    print()


async def _whole_answer(stream: AsyncIterator[GenerateResponse]) -> tables.Row:
    responses = [response async for response in stream]
    outputs = [output for response in responses for output in response.outputs]
    usage = responses[-1].usage
    return {
        "request_id": responses[0].request_id,
        "replica": responses[0].replica_id,
        "text": "".join(output.text for output in outputs),
        "finish_reason": FinishReason.Name(outputs[-1].finish_reason).removeprefix("FINISH_REASON_").lower(),
        "usage": {field.name: getattr(usage, field.name) for field in usage.DESCRIPTOR.fields},
    }


def _read_prompt() -> str:
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stdin:
            return stdin.read()
    except UnicodeDecodeError as error:
        raise UsageError(f"standard input is not UTF-8 text: {error}") from None
