"""Starts and stops vLLM without blocking the event loop, so that heartbeats flow while it loads."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from dpmesh._errors import StartError
from dpmesh._process.tree import ProcessTree
from dpmesh.replica._engines.engine import Engine, EngineSpec, Footprint

if TYPE_CHECKING:
    from dpmesh.replica._engines.vllm.engine import VllmEngine


def footprint(spec: EngineSpec) -> Footprint:
    from dpmesh.replica._engines.vllm import flags

    return flags.footprint(spec)


@asynccontextmanager
async def open_engine(spec: EngineSpec, on_step: Callable[[], None]) -> AsyncIterator[Engine]:
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # a fork would copy gRPC's threads
    os.environ.setdefault("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")  # or a listed domain could lead anywhere
    tree = ProcessTree()
    os.environ.update(tree.environment)  # for vLLM's processes to inherit
    loading: Future[VllmEngine] = Future()
    loading.set_running_or_notify_cancel()

    def load() -> None:
        try:
            from dpmesh.replica._engines.vllm.engine import VllmEngine

            loading.set_result(VllmEngine(spec, on_step))
        except Exception as error:
            loading.set_exception(error)
        except SystemExit as error:
            loading.set_exception(RuntimeError(f"vLLM exited with {error.code}"))

    # A daemon thread, since a load cannot be interrupted and must not hold up the exit.
    threading.Thread(target=load, name="load", daemon=True).start()
    async with AsyncExitStack() as stack:
        stack.callback(tree.end)
        try:
            engine = await asyncio.wrap_future(loading)
            await stack.enter_async_context(engine.serving())
        except StartError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise StartError(f"model {spec.model!r} failed to load: {cause}") from error
        yield engine
