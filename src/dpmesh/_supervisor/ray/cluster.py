"""This process's connection to a running Ray cluster. Ray is imported only once it is known to be there."""

import asyncio
import logging
import os
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec

from dpmesh._config.mesh import MeshConfig
from dpmesh._errors import StartError, UsageError
from dpmesh._net.address import DEFAULT_SCHEDULER, Address, is_loopback
from dpmesh._supervisor.ray.requirements import served_names

CONNECT_LIMIT_S = 60  # left alone, Ray tries for many minutes


@asynccontextmanager
async def hosting(config: MeshConfig) -> AsyncIterator[tuple[MeshConfig, str]]:
    """Joins the cluster that is to run this mesh. Gives the config with `listen` set, and this node's IP."""
    assert config.ray_address
    if config.advertise:
        raise UsageError("leave out --advertise: each replica gives the address of its own node")
    names = served_names(config.models, config.ray_resources or {})  # so that a plain mistake starts nothing
    async with connected(config.ray_address) as ip:
        from dpmesh._supervisor.ray.stopping import stoppable

        if not config.listen:
            own = Address(ip, Address.parse(DEFAULT_SCHEDULER).port if config.shim else 0)
            wildcard = own._replace(host="::" if ":" in ip else "0.0.0.0")
            config = replace(config, listen=own if is_loopback(own) else wildcard)
        async with stoppable(names) if config.shim else nullcontext():  # only its owner stops a private mesh
            yield config, ip


@asynccontextmanager
async def connected(address: str) -> AsyncIterator[str]:
    """Gives the address of this node. Whatever is made in the block ends with it, or with this process."""
    if "://" in address or address == "local":
        raise UsageError(
            f"the Ray address must be auto or the head's HOST:PORT, not {address!r}; run this on a node of "
            "the cluster, or through `ray job submit`"
        )
    if not find_spec("ray"):
        raise UsageError("Ray is not installed: install dpmesh with its [ray] extra")
    # Read on import. Ray's own handler would abort this process soon after SIGTERM, during the drain.
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
    import ray

    from dpmesh._supervisor.ray.runner import own_ip

    connecting: Future[object] = Future()
    connecting.set_running_or_notify_cancel()

    def connect() -> None:
        try:
            connecting.set_result(ray.init(address, log_to_driver=False, logging_level=logging.ERROR))
        except Exception as error:
            connecting.set_exception(error)

    # A daemon thread, since Ray cannot be interrupted, and on the main one it would take over SIGTERM.
    threading.Thread(target=connect, name="ray-init", daemon=True).start()
    try:
        await asyncio.wait_for(asyncio.wrap_future(connecting), CONNECT_LIMIT_S)
    except Exception as error:
        why = str(error).replace("`--address`", "`--ray-address`")
        why = why or f"no answer in {CONNECT_LIMIT_S} s; is this machine one of its nodes?"
        raise StartError(f"cannot join the Ray cluster at {address}: {why}") from error
    try:
        yield own_ip()
    finally:
        ray.shutdown()
