"""Divides a model's replicas among its supervisors, and never moves one that has a place."""

from collections.abc import Sequence
from typing import NamedTuple


class Host(NamedTuple):
    share: int  # now
    room: int  # how many it can run
    low: int
    high: int
    ready: int  # how many take requests


def split(total: int, hosts: Sequence[Host]) -> list[int]:
    """`total` must lie between the sums of the bounds. What no host has room for is still given out."""
    shares = [min(max(host.share, host.low), host.high) for host in hosts]

    def giver() -> int | None:
        able = (i for i, host in enumerate(hosts) if shares[i] > host.low)
        return max(
            able,
            key=lambda i: (shares[i] > hosts[i].room, shares[i] > hosts[i].ready, shares[i]),
            default=None,
        )

    def taker() -> int | None:
        able = (i for i, host in enumerate(hosts) if shares[i] < host.high)
        return min(able, key=lambda i: (shares[i] >= hosts[i].room, shares[i]), default=None)

    while True:
        surplus, source, target = sum(shares) - total, giver(), taker()
        if surplus > 0 and source is not None:
            shares[source] -= 1
        elif surplus < 0 and target is not None:
            shares[target] += 1
        elif source is None or target is None:
            return shares
        elif shares[source] > hosts[source].room and shares[target] < hosts[target].room:
            shares[source] -= 1
            shares[target] += 1
        else:
            return shares
