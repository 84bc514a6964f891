"""The methods of `LLM` that pause its engines or change their weights."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar
from urllib.parse import urlencode

from dpmesh._errors import MeshError
from dpmesh.client._calls.direct import HttpAnswer
from dpmesh.client._control import PauseMode
from dpmesh.client._orders.engines import Engines
from dpmesh.client._orders.training import Training, checked, json_request
from dpmesh.v1.error_pb2 import INTERNAL, INVALID_REQUEST
from dpmesh.v1.weights_pb2 import WeightsStatus

T = TypeVar("T")


class WeightsMethods(ABC):
    """Each method acts on every replica. On a running mesh, it needs the mesh token."""

    @abstractmethod
    def _with_engines(self, work: Callable[[Engines], Coroutine[Any, Any, T]]) -> T: ...

    def update_weights(
        self, request: str | os.PathLike[str], *, mode: PauseMode | None = None
    ) -> WeightsStatus:
        """Loads the weights in this folder, or of this name on the Hub, with no restart.

        Calls that are running in other threads finish first, unless `mode` is "abort" or "keep". The result
        has the new `spec.version`, and the `errors` of replicas that therefore do not serve. It raises
        MeshError if none has the weights.
        """
        if not isinstance(request, str | os.PathLike):
            raise TypeError("give a folder or a Hub name; a trainer's transfer goes through a shim's routes")
        source = os.path.abspath(request) if os.path.exists(request) else os.fspath(request)
        status = self._with_engines(lambda on: on.control.update_weights(source, model=on.model, mode=mode))
        return status if status.done else checked(status)

    def pause(self, mode: PauseMode | None = None) -> None:
        """Stops the engines. Calls wait until `resume`."""
        checked(self._with_engines(lambda on: on.control.pause(on.model, mode=mode)))

    def resume(self) -> None:
        """Undoes `pause`."""
        checked(self._with_engines(lambda on: on.control.resume(on.model)))

    def sleep(self, level: int = 1, mode: PauseMode = "abort", reset_connector: bool = True) -> None:
        """Frees the GPUs' memory, as in vLLM. It needs `enable_sleep_mode=True`."""
        self._train("/sleep", level=level, mode=mode, reset_connector=reset_connector)

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Returns whether all is awake. With `["weights"]`, the KV cache stays away."""
        return bool(self._train("/wake_up", tags=tags or ())["status"] == "awake")

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> list[Any]:
        """Calls the workers' method of this name. Arguments travel as JSON, and a scalar returns as text."""
        if not isinstance(method, str):
            raise TypeError("no function is sent to the workers; name a method of a worker_extension_cls")
        fields = {"method": method, "timeout": timeout, "args": args, "kwargs": kwargs or {}}
        return list(self._train("/collective_rpc", fields)["results"])

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Returns whether every replica could clear its cache."""
        query = urlencode(
            {"reset_running_requests": reset_running_requests, "reset_external": reset_connector}
        )

        async def reset(on: Engines) -> list[HttpAnswer]:
            replicas = await on.replicas()
            return await on.ask(replicas, [json_request("/reset_prefix_cache", query=query)] * len(replicas))

        return all(_fields(answer).get("success", True) for answer in self._with_engines(reset))

    def _train(self, path: str, fields: dict[str, Any] | None = None, **query: Any) -> Any:
        request = json_request(path, fields, urlencode(query, doseq=True))
        return _fields(self._with_engines(lambda on: Training(on).answer(request)))


def _fields(answer: HttpAnswer) -> Any:
    if answer.status == 404:
        raise MeshError(INVALID_REQUEST, "this needs replicas that were started with VLLM_SERVER_DEV_MODE=1")
    if answer.status >= 400:
        raise MeshError(
            INVALID_REQUEST if answer.status < 500 else INTERNAL, answer.body.decode(errors="replace")
        )
    return json.loads(answer.body or b"{}")
