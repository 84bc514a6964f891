"""`dpctl attach` runs a replica for each of some `vllm serve` servers, in this one process."""

import asyncio
import logging
import os
from argparse import Namespace

from dpmesh import _telemetry
from dpmesh._cli.commands.serve import _become_server
from dpmesh._config.engine import EngineSpec, ServerLimits
from dpmesh._config.setting import read_settings
from dpmesh._errors import UsageError
from dpmesh._limits import MAX_REPLICAS_PER_HOST
from dpmesh._net.address import Address, local_host_towards
from dpmesh._net.credentials import check_secret, read_text
from dpmesh._tasks import cancel_and_wait, first_of
from dpmesh.client._control import Control
from dpmesh.client._weights import HEARD_WITHIN_S, mixed_weights_warning
from dpmesh.replica._attachment import Attachment, replica_id_for
from dpmesh.replica._engines.attached.server import base_url
from dpmesh.replica._server import ReplicaSettings

_log = logging.getLogger("dpmesh")
_KEY_VARIABLE = "VLLM_API_KEY"


async def attach(args: Namespace) -> None:
    urls, key, limits = _urls(args.urls), _key(args), read_settings(ServerLimits, vars(args))
    if args.advertise and args.advertise.is_wildcard:
        raise UsageError(f"--advertise {args.advertise} is not an address that clients can reach")
    listen = args.listen or Address(local_host_towards(args.scheduler), 0)
    _, credentials = _become_server(args, listen)
    attachments = [
        Attachment(
            url,
            key,
            limits,
            ReplicaSettings(
                EngineSpec("attached", url),
                args.scheduler,
                _shifted(listen, index),
                args.advertise and _shifted(args.advertise, index),
                replica_id_for(url),
                credentials,
                args.stall_timeout,
            ),
        )
        for index, url in enumerate(urls)
    ]
    with _telemetry.tracing("dpmesh-replica") as tracer:
        tasks = [asyncio.create_task(each.run(tracer)) for each in attachments]
        tasks.append(
            asyncio.create_task(
                _warn_of_mixed_weights(Control(str(args.scheduler), credentials), attachments)
            )
        )
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except asyncio.CancelledError:
            _log.info("draining for up to %g s; a second signal stops at once", args.drain_timeout)
            await asyncio.gather(*(each.drain(args.drain_timeout) for each in attachments))
            raise
        finally:
            await cancel_and_wait(*tasks)


async def _warn_of_mixed_weights(control: Control, attachments: list[Attachment]) -> None:
    warned = None
    async with control:
        while await first_of(*(each.joined.wait() for each in attachments)):
            for each in attachments:
                each.joined.clear()
            await asyncio.sleep(HEARD_WITHIN_S)
            warning = await mixed_weights_warning(control, [each.replica_id for each in attachments])
            if warning and warning != warned:
                _log.warning("%s", warned := warning)


def _urls(given: list[str]) -> list[str]:
    if len(given) > MAX_REPLICAS_PER_HOST:
        raise UsageError(f"one `dpctl attach` takes at most {MAX_REPLICAS_PER_HOST} servers")
    try:
        urls = list(map(base_url, given))
    except ValueError as error:
        raise UsageError(str(error)) from None
    if twice := next((url for url in urls if urls.count(url) > 1), None):
        raise UsageError(f"{twice} is given twice")
    return urls


def _key(args: Namespace) -> str | None:
    if args.api_key_file:
        key, where = read_text(args.api_key_file).strip(), f"the key in {args.api_key_file}"
    elif args.api_key is not None:
        key, where = args.api_key, "--api-key"
    elif not (key := os.environ.get(where := _KEY_VARIABLE, "")):
        return None
    check_secret(key, where)
    return key


def _shifted(address: Address, ports: int) -> Address:
    if address.port + ports > 65_535:
        raise UsageError(f"there are too few ports after {address} for all the servers")
    return address._replace(port=address.port and address.port + ports)
