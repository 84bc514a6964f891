"""The commands that act on a running mesh: drain, restart and logs."""

import asyncio
import sys
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

import grpc

from dpmesh import _errors
from dpmesh._cli import access, tables
from dpmesh._cli.commands.following import following_replicas, outlasting
from dpmesh._errors import StartError, printable
from dpmesh._lifecycle import CANNOT_START, MAY_BE_DRAINING, READY, RESTING
from dpmesh._net import transport
from dpmesh._net.address import Address
from dpmesh.client._control import Control
from dpmesh.client._overview import state_name
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.operations_pb2 import ShimDrainRequest, UsageRequest
from dpmesh.v1.operations_pb2_grpc import ShimStub

if TYPE_CHECKING:
    from dpmesh.v1.operations_pb2_grpc import ShimAsyncStub

_POLL_INTERVAL_S = 0.25


async def drain(args: Namespace) -> None:
    async with access.control(args) as client:
        ids = [args.id] if args.id else await _on_host(client, args.host)
        if args.now and len(ids) > 1 and not args.undo:  # or requests would move from one of them to the next
            await asyncio.gather(*map(client.drain, ids))
        replicas = await asyncio.gather(*(client.drain(each, undo=args.undo, now=args.now) for each in ids))
        if args.wait:
            async for replicas in following_replicas(client, ids):
                if all(replica.state not in MAY_BE_DRAINING for replica in replicas):
                    break
            for gone in sorted(set(ids) - {replica.info.id for replica in replicas}):
                tables.note(f"Replica {gone} left the mesh. If it still runs, it may have requests open.")
    tables.report_replicas(replicas, "\n".join(map(_drain_state, replicas)), args.output)


def _drain_state(replica: fleet.ReplicaStatus) -> str:
    left = replica.load.running + replica.load.waiting
    open_now = f", with {left} sequence(s) open" if left else ""
    return f"{replica.info.id} is {state_name(replica.state)}{open_now}"


async def _on_host(client: Control, host: str) -> list[str]:
    running = [replica.info for replica in await client.replicas() if replica.info.address]
    ids = [info.id for info in running if host.strip("[]").lower() in _host_names(info)]
    if not ids:
        hosts = ", ".join(sorted({info.host for info in running})) or "none"
        raise StartError(f"no replica runs on {host!r}; the hosts are {hosts}")
    return ids


def _host_names(info: fleet.ReplicaInfo) -> set[str]:
    return {
        info.host.lower(),
        info.host.lower().partition(".")[0],
        info.address.rpartition(":")[0].strip("[]"),
    }


@asynccontextmanager
async def _shim(address: Address, args: Namespace) -> AsyncIterator["ShimAsyncStub"]:
    async with transport.channel(str(address), access.credentials(args)) as channel:
        try:
            yield ShimStub(channel)
        except grpc.aio.AioRpcError as error:
            absent = StartError(f"no shim has its gRPC port at {address}")
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                absent = StartError(f"the server at {address} is not a shim, or is too old for this command")
            raise _errors.from_rpc(error) or absent from None


async def usage(args: Namespace) -> None:
    counts = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")
    totals = defaultdict[str, Counter[str]](Counter)
    for address in dict.fromkeys(args.shims):
        async with _shim(address, args) as shim:
            for each in (await shim.GetUsage(UsageRequest(), timeout=10)).tenants:
                totals[each.tenant].update({name: getattr(each, name) for name in counts})
    rows = [{"tenant": tenant, **totals[tenant]} for tenant in sorted(totals)]
    columns = {name.upper().replace("_", "-"): f"{{{name}}}" for name in ("tenant", *counts)}
    tables.show(rows, columns, args.output, if_empty="No request has been answered since the shim started.")


async def drain_shim(args: Namespace) -> None:
    async with _shim(args.shim, args) as shim:
        while True:
            reply = await shim.Drain(ShimDrainRequest(undo=args.undo), timeout=10)
            if args.undo or not args.wait or not reply.open_requests:
                break
            await asyncio.sleep(_POLL_INTERVAL_S)
    state = "serving" if args.undo else "draining"
    text = f"The shim is {state}, with {reply.open_requests} request(s) open"
    tables.report({"state": state, "open_requests": reply.open_requests}, text, args.output)


async def restart(args: Namespace) -> None:
    async with access.control(args) as client:
        found = [replica for replica in await client.replicas() if replica.info.id == args.id]
        before = sum(replica.restarts for replica in found)
        await client.restart(args.id)
        if not args.wait or args.output != "json":  # JSON is one document
            tables.report_replicas(found, f"{args.id} is restarting", args.output)
        if not args.wait:
            return
        async for replicas in following_replicas(client, [args.id]):
            if not replicas:
                raise StartError(f"replica {args.id} has left the mesh")
            for replica in (each for each in replicas if each.restarts > before):
                if replica.state == READY or replica.state in RESTING:
                    return tables.report_replicas([replica], f"{args.id} is ready", args.output)
                if replica.state in CANNOT_START:
                    raise StartError(f"replica {args.id} failed: {replica.last_error.splitlines()[0]}")


async def logs(args: Namespace) -> None:
    shown = printable if sys.stdout.isatty() else str
    async with access.control(args) as client:
        part = await client.read_log(args.id)
        lines = part.text.splitlines(keepends=True)
        print(shown("".join(lines[max(0, len(lines) - args.tail) :])), end="", flush=True)
        while args.follow:
            await asyncio.sleep(_POLL_INTERVAL_S)
            part = await outlasting(partial(client.read_log, args.id, offset=part.next_offset))
            print(shown(part.text), end="", flush=True)
