"""This process's connection to a running Ray cluster."""

import asyncio
import logging
import os
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager

# Read on import. Ray's own handler would abort this process soon after SIGTERM, in the middle of the drain.
os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"

import ray

from dpmesh._errors import StartError
from dpmesh._supervisor.ray.runner import own_ip

CONNECT_LIMIT_S = 60  # left alone, Ray tries for many minutes


@asynccontextmanager
async def connected(address: str) -> AsyncIterator[str]:
    """Gives the address of this node. Whatever is made in the block ends with it, or with this process."""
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
