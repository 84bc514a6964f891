"""Counts what each tenant has used, and holds each key to its tokens a minute."""

import math
import time

from dpmesh._errors import MeshError, try_again_in
from dpmesh.client._shim.counters import Counters, cell_of
from dpmesh.client._shim.metrics.instruments import Metrics
from dpmesh.client._streams.link import TokenCounts
from dpmesh.v1.error_pb2 import TOO_MANY_REQUESTS
from dpmesh.v1.operations_pb2 import ApiKey, TenantUsage, UsageResponse

MAX_TENANT_LABELS = 1024
_MINUTE_US = 60_000_000
_COUNTED = {
    "requests": "Complete, successful answers from an engine",
    "prompt_tokens": "Their prompt tokens",
    "cached_tokens": "The part of those that came from a prefix cache",
    "output_tokens": "Their output tokens",
}


class TenantUsages:
    """The shim's usage counters, by tenant."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._labels: set[str] = set()
        self._counters = [
            metrics.counter(f"dpmesh.tenant.{name}", meaning, ("tenant",))
            for name, meaning in _COUNTED.items()
        ]

    def add(self, tenant: str, usage: TokenCounts) -> None:
        if is_new := tenant not in self._labels:
            if len(self._labels) < MAX_TENANT_LABELS:
                self._labels.add(tenant)
            else:
                tenant = "_OTHER"
        for count, amount in zip(self._counters, (1, *usage), strict=True):
            if amount or is_new:
                count(amount, (tenant,))

    def totals(self) -> UsageResponse:
        """Over all of the shim's workers."""
        found: dict[str, TenantUsage] = {}
        for family in self._metrics.collect():
            if (name := family.name.removeprefix("dpmesh_tenant_")) in _COUNTED:
                for sample in family.samples:
                    tenant = sample.labels["tenant"]
                    setattr(found.setdefault(tenant, TenantUsage(tenant=tenant)), name, int(sample.value))
        return UsageResponse(tenants=[found[tenant] for tenant in sorted(found)])


class TokenQuota:
    """A token bucket for each key, which holds one minute's tokens and may go into debt.

    Its whole state is the time at which the bucket is no longer in debt, which all workers share.
    """

    def __init__(self, counters: Counters) -> None:
        self._counters = counters

    def take(self, key: ApiKey, tokens: int) -> None:
        """Charges a request's prompt, or refuses the request if the key is in debt."""
        if debt_us := self._charge(key, tokens, unless_in_debt=True):
            message = f"this key is over its quota of {key.tokens_per_minute} tokens a minute"
            raise try_again_in(math.ceil(debt_us / 1e6), MeshError(TOO_MANY_REQUESTS, message))

    def settle(self, key: ApiKey, tokens: int) -> None:
        """Charges what a request used beyond what it was charged, which may be less than nothing."""
        self._charge(key, tokens, unless_in_debt=False)

    def _charge(self, key: ApiKey, tokens: int, *, unless_in_debt: bool) -> int:
        now_us = time.time_ns() // 1000
        with self._counters.changing(cell_of(key.digest)) as cell:
            paid_up_us = max(cell.value, now_us - _MINUTE_US)
            if unless_in_debt and paid_up_us > now_us:
                return paid_up_us - now_us
            cell.value = max(0, paid_up_us + tokens * _MINUTE_US // key.tokens_per_minute)
            return 0
