"""What a batch asks about the mesh before it begins."""

import asyncio

from dpmesh._errors import MeshError
from dpmesh._lifecycle import STAYS_OUT
from dpmesh.client._client import Client
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.fleet_pb2 import ModelStatus, ReplicaStatus

_POLL_INTERVAL_S = 0.1


async def ready_models(client: Client, name: str = "") -> list[ModelStatus]:
    """The mesh's models, once the one of this name, or else any one, has a loaded replica."""
    while True:
        models = await client.status()
        named = [model for model in models if name in (model.model, *model.aliases)]
        # The names of aliases and adapters are known only when a replica has loaded.
        loaded = (m.ready_replicas + m.dozing_replicas + m.paused_replicas for m in named or models)
        if any(loaded) or not models:
            return models
        if not any(model.wanted_replicas for model in named or models):
            if len(named or models) > 1:
                return models  # the rows will wake those that they need
            await _wake(client, (named or models)[0].model)
        replicas = await visible_replicas(client, name if named else "")
        if replicas and all(replica.state in STAYS_OUT for replica in replicas):
            raise MeshError(
                reasons.NO_REPLICA, "no replica is ready or on its way; see `dpctl replicas list`"
            )
        await asyncio.sleep(_POLL_INTERVAL_S)


async def _wake(client: Client, model: str) -> None:
    """Only a request brings a model back from zero replicas."""
    try:
        async for _ in client.generate("Hello", model=model, max_tokens=1, priority="batch"):
            pass
    except MeshError as error:
        if error.reason != reasons.INVALID_REQUEST:  # as from a model that only embeds
            raise


async def visible_replicas(client: Client, model: str) -> list[ReplicaStatus]:
    """The model's replicas. A client that has only an API key sees none."""
    try:
        return await client.replicas(model=model)
    except MeshError as error:
        if error.reason != reasons.FORBIDDEN:
            raise
        return []
