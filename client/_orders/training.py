"""Answers the routes with which a trainer drives one `vllm serve`, for all of a model's replicas."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, cast
from urllib.parse import parse_qs

from dpmesh import _bodies
from dpmesh._errors import MeshError, invalid
from dpmesh.client._calls.direct import HttpAnswer
from dpmesh.client._control import PauseMode
from dpmesh.client._orders.engines import Engines
from dpmesh.v1 import weights_pb2 as pb
from dpmesh.v1.error_pb2 import INTERNAL
from dpmesh.v1.fleet_pb2 import ReplicaInfo
from dpmesh.v1.replica_pb2 import HttpRequest

Json = dict[str, Any]
_JSON = "application/json"
_NO = ("0", "false", "no", "off")
_REPORT_LIMIT_S, _POLL_INTERVAL_S = 10.0, 0.02  # for a replica's news to reach the scheduler


class _RefusedError(Exception):
    """Carries a replica's own error reply out to the caller."""


def json_request(path: str, fields: Json | None = None, query: str = "") -> HttpRequest:
    return HttpRequest(
        path=path, content_type=_JSON, body=_bodies.to_json(fields or {}), query=query.encode()
    )


def checked(status: pb.WeightsStatus) -> pb.WeightsStatus:
    for replica_id, why in sorted(status.errors.items()):
        raise MeshError(INTERNAL, f"{len(status.errors)} replica(s) failed; {replica_id}: {why}")
    return status


class Training:
    """One call of such a route. The trainer's group has each replica's workers in turn, in order of id."""

    def __init__(self, engines: Engines) -> None:
        self._engines, self._control, self._model = engines, engines.control, engines.model
        self._request = HttpRequest()
        self._query: dict[str, list[str]] = {}

    async def answer(self, request: HttpRequest) -> HttpAnswer:
        if self._engines.only:
            raise invalid(f"{request.path} acts on all of a model's replicas, so it cannot name one")
        self._request, self._query = request, parse_qs(request.query.decode(errors="replace"))
        handler: Callable[[], Awaitable[Json]] = getattr(self, request.path.replace("/", "_"))
        try:
            return HttpAnswer(200, _JSON, (), _bodies.to_json(await handler()))
        except _RefusedError as refusal:
            return cast(HttpAnswer, refusal.args[0])

    async def _pause(self) -> Json:
        checked(await self._control.pause(self._model, mode=self._mode()))
        if self._option("clear_cache", "true").lower() not in _NO:
            clearing = json_request("/reset_prefix_cache", query="reset_running_requests=true")
            await self._ask(await self._replicas(), clearing)
        return {"status": "paused"}

    async def _resume(self) -> Json:
        checked(await self._control.resume(self._model))
        return {"status": "resumed"}

    async def _sleep(self) -> Json:
        if (level := self._option("level", "1")) not in ("0", "1", "2"):
            raise invalid("the level of a sleep must be 0, 1 or 2")
        if self._option("reset_connector", "true").lower() in _NO:
            raise invalid("a sleep always resets the KV connector, so reset_connector cannot be false")
        if level == "0":
            checked(await self._control.pause(self._model, mode=self._mode()))
        else:
            checked(await self._control.sleep(self._model, level=int(level), mode=self._mode()))
        return {"status": "sleeping", "level": int(level)}

    async def _wake_up(self) -> Json:
        tags = self._query.get("tags")
        if unknown := set(tags or ()) - {"weights", "kv_cache", "scheduling"}:
            raise invalid(f"{min(unknown)!r:.40} is not weights, kv_cache or scheduling")
        status = checked(await self._control.wake(self._model, only_weights=tags == ["weights"]))
        return {"status": "sleeping" if status.spec.paused else "awake", "tags": tags}

    async def _collective_rpc(self) -> Json:
        replicas, fields = await self._replicas(), _bodies.parse(self._request.body)
        options = fields.get("kwargs") or {}
        reloads_same = not (
            options or fields.get("args") or replicas[0].source.startswith("/")
        )  # from the Hub
        if fields.get("method") != "reload_weights" or reloads_same:
            answers = await self._ask(replicas, self._request)
            return {"results": [result for answer in answers for result in answer.get("results", ())]}
        if fields.get("args") or not isinstance(options, dict) or options.keys() - {"weights_path"}:
            raise invalid("reload_weights takes only the keyword weights_path")
        source, workers = str(options.get("weights_path") or replicas[0].source), await self._sizes(replicas)
        checked(await self._control.update_weights(source, model=self._model))
        return {"results": [None] * sum(workers)}

    async def _get_world_size(self) -> Json:
        sizes = await self._sizes(await self._replicas())
        return {"world_size": sizes[0] if self._option("include_dp", "true").lower() in _NO else sum(sizes)}

    async def _init_weight_transfer_engine(self) -> Json:
        replicas, fields = await self._replicas(), _bodies.parse(self._request.body)
        if any(info.HasField("rank") for info in replicas):
            raise invalid("a trainer cannot send weights to an expert-parallel group; use reload_weights")
        info, bodies = fields.get("init_info"), [fields] * len(replicas)
        if isinstance(info, dict) and isinstance(first := info.get("rank_offset"), int):
            *offsets, end = accumulate(await self._sizes(replicas), initial=first)
            if info.get("world_size", end) != end:  # the group would wait forever
                raise invalid(f"world_size must be {end}, as the replicas now have {end - first} workers")
            bodies = [fields | {"init_info": info | {"rank_offset": offset}} for offset in offsets]
        answer, *_ = await self._ask(replicas, *(json_request(self._request.path, body) for body in bodies))
        with suppress(TimeoutError):
            async with asyncio.timeout(_REPORT_LIMIT_S):
                ids = {info.id for info in replicas}
                while any(r.id in ids and not r.has_trainer for r in await self._replicas()):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_INTERVAL_S)
        return answer

    async def _shutdown_weight_transfer_engine(self) -> Json:
        return (await self._ask(await self._members(), self._request))[0]

    async def _start_weight_update(self) -> Json:
        members = await self._members()
        status = await self._control._receive_weights(self._model, receiving=True)
        try:
            return (await self._ask(members, self._request))[0]
        except _RefusedError:
            if not status.spec.paused:
                await self._control.resume(self._model)
            raise

    async def _update_weights(self) -> Json:
        members, requests = await self._members(), [self._request]
        if isinstance(parts := _bodies.parse(self._request.body).get("update_info"), list):
            bounds = list(accumulate(await self._sizes(members), initial=0))
            if len(parts) != bounds[-1]:
                raise invalid(f"update_info has {len(parts)} entries, for {bounds[-1]} workers")
            path = self._request.path
            requests = [json_request(path, {"update_info": parts[a:b]}) for a, b in pairwise(bounds)]
        return (await self._ask(members, *requests))[0]

    async def _finish_weight_update(self) -> Json:
        members, fields = await self._members(), _bodies.parse(self._request.body or b"{}")
        try:
            answer, *_ = await self._ask(members, self._request)
        finally:  # those that have the weights serve, and the others wait for the next update
            status = await self._control._receive_weights(self._model, receiving=False)
        if label := fields.get("weight_version"):
            await self._ask(members, json_request("/update_weight_version", {"new_version": label}))
        return answer | {"replicas": list(status.done), "failed_replicas": dict(status.errors)}

    async def _update_weight_version(self) -> Json:
        return (await self._ask(await self._replicas(), self._request))[0]

    def _option(self, name: str, default: str) -> str:
        return self._query.get(name, [default])[-1]

    def _mode(self) -> PauseMode:
        return cast(PauseMode, self._option("mode", "abort"))

    async def _replicas(self) -> list[ReplicaInfo]:
        replicas = await self._engines.replicas()
        if len({info.models[0] for info in replicas}) > 1:
            raise invalid("the mesh serves several models, so add ?model=NAME")
        return replicas

    async def _members(self) -> list[ReplicaInfo]:
        if members := [info for info in await self._replicas() if info.has_trainer]:
            return members
        raise invalid("no replica is in a trainer's group; call /init_weight_transfer_engine first")

    async def _sizes(self, replicas: Sequence[ReplicaInfo]) -> list[int]:
        request = HttpRequest(path="/get_world_size", query=b"include_dp=false")
        return [answer["world_size"] for answer in await self._ask(replicas, request)]

    async def _ask(self, replicas: Sequence[ReplicaInfo], *requests: HttpRequest) -> list[Json]:
        """Takes one request for all, or one for each."""
        answers = await self._engines.ask(replicas, requests * (len(replicas) // len(requests)))
        for answer in answers:
            if answer.status >= 400:
                raise _RefusedError(answer)
        return [json.loads(answer.body or b"{}") for answer in answers]
