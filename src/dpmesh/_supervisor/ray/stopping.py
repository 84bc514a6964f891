"""How `dpctl ray down` finds a mesh, and stops it: through an actor that lives as long as the mesh does."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dpmesh._tasks import background

_NAMESPACE = "dpmesh"


class _StopActor:
    """The named actor by which other processes find a mesh, and tell it to stop."""

    def __init__(self, models: Sequence[str]) -> None:
        self._models = models
        self._off = asyncio.Event()

    async def models(self) -> Sequence[str]:
        return self._models

    async def wait_off(self) -> None:
        await self._off.wait()

    async def turn_off(self) -> None:
        """Tells the mesh to stop, and returns only when the actor has ended with it."""
        self._off.set()
        await asyncio.Future()


@asynccontextmanager
async def stoppable(models: Sequence[str]) -> AsyncIterator[None]:
    """Lets another process cancel the task that runs the block, as a signal would."""
    owner, context = asyncio.current_task(), ray.get_runtime_context()
    assert owner
    here = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False)  # or it would keep a GPU node up
    options = {"name": context.get_job_id(), "namespace": _NAMESPACE, "scheduling_strategy": here}
    actor: Any = ray.remote(_StopActor).options(num_cpus=0, max_restarts=-1, **options).remote(models)

    async def obey() -> None:
        await actor.wait_off.options(max_task_retries=-1).remote()
        if not owner.cancelling():  # a second cancel would cut the drain short
            owner.cancel()

    async with background(obey()):
        yield


@dataclass(frozen=True)
class RayMesh:
    """A running `dpctl ray up`, as another process in the cluster sees it."""

    models: Sequence[str]
    _actor: Any

    async def stop(self) -> None:
        """Returns when its command has left the cluster."""
        with suppress(RayError):
            await self._actor.turn_off.remote()


async def meshes() -> list[RayMesh]:
    found = []
    for entry in ray.util.list_named_actors(all_namespaces=True):
        with suppress(ValueError, ActorDiedError):  # it has just ended
            if entry["namespace"] == _NAMESPACE:
                actor = ray.get_actor(entry["name"], _NAMESPACE)
                found.append(RayMesh(await actor.models.remote(), actor))
    return found
