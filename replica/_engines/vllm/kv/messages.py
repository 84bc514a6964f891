"""What the front end and the engine core tell each other about KV, inside vLLM's own messages."""

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple

CORE_CALL = "dpmesh_call"  # the engine core's method, which passes a call on to its scheduler
_KEY = "dpmesh_kv"


class KvOrder(NamedTuple):
    """What the core should do about one sequence's KV."""

    engine_id: str = ""  # by which the front end knows its prompt
    holding_id: int = 0
    peer_address: str = ""
    skip_host: bool = False
    adapter_version: int = 0

    def put_in(self, request: Any) -> None:
        """Every request gets one, in place of whatever a caller has given under the same key."""
        kind, field = _place_in(request)
        params = copy(getattr(request, kind))  # the sequences of a prompt may share theirs
        setattr(params, field, {**(getattr(params, field) or {}), _KEY: tuple(self)})
        setattr(request, kind, params)

    @classmethod
    def of(cls, request: Any) -> "KvOrder":
        """Takes it out of the parameters, which go on to the workers."""
        if not hasattr(request, _KEY):
            kind, field = _place_in(request)
            extra = getattr(params := getattr(request, kind), field) or {}
            setattr(request, _KEY, cls(*extra.pop(_KEY, ())))
            setattr(params, field, extra or None)
        order: KvOrder = getattr(request, _KEY)
        return order


def _place_in(request: Any) -> tuple[str, str]:
    is_pooling = request.sampling_params is None
    return ("pooling_params", "extra_kwargs") if is_pooling else ("sampling_params", "extra_args")


class KvNews(NamedTuple):
    """What has happened since the last step's stats."""

    holdings: Sequence[tuple[int, int, int]] = ()  # an id, and its Extent
    fetches: Sequence[tuple[str, int, int, float]] = ()  # KvOrder.engine_id, and its Fetched

    def put_in(self, stats: Any) -> None:
        if any(self):
            stats.kv_connector_stats = {**(stats.kv_connector_stats or {}), _KEY: tuple(self)}

    @classmethod
    def taken_from(cls, stats: Any) -> "KvNews | None":
        """vLLM's loggers must not see it."""
        if stats is None or _KEY not in (stats.kv_connector_stats or ()):
            return None
        news = cls(*stats.kv_connector_stats.pop(_KEY))
        stats.kv_connector_stats = stats.kv_connector_stats or None
        return news


class CacheFacts(NamedTuple):
    """What only the core knows about its cache."""

    is_followed: bool
    host_tokens: int
    kv_format: int
