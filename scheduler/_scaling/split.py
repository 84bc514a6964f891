"""Divides a model's replicas among its supervisors, and never moves one that has a place."""

from collections.abc import Iterator, Sequence
from heapq import merge, nlargest
from itertools import islice
from typing import NamedTuple


class Host(NamedTuple):
    """One supervisor's share of a model's replicas, and the limits on that share."""

    share: int  # now
    room: int  # how many it can run
    low: int
    high: int
    ready: int  # how many take requests


def split(total: int, hosts: Sequence[Host]) -> list[int]:
    """`total` must lie between the sums of the bounds. What no host has room for is still given out."""
    shares = [min(max(host.share, host.low), host.high) for host in hosts]

    def give_up(count: int) -> None:
        """Those with no place go first, then those that take no requests, then the largest shares."""
        steps = (
            (share > host.room, share > host.ready, share, index)
            for index, host in enumerate(hosts)
            for share in range(shares[index], max(host.low, shares[index] - count), -1)
        )
        for *_, index in nlargest(count, steps):
            shares[index] -= 1

    def hand_out(count: int) -> None:
        """Gives replicas to the smallest shares, among the hosts with room first."""
        offers = (_offers(index, shares[index], host) for index, host in enumerate(hosts))
        for *_, index in list(islice(merge(*offers), count)):
            shares[index] += 1

    if (surplus := sum(shares) - total) > 0:
        give_up(surplus)
    else:
        hand_out(-surplus)
    pairs = list(zip(shares, hosts, strict=True))
    waiting = sum(max(0, share - max(host.room, host.low)) for share, host in pairs)
    free = sum(max(0, min(host.room, host.high) - share) for share, host in pairs)
    if moves := min(waiting, free):
        give_up(moves)
        hand_out(moves)
    return shares


def _offers(index: int, share: int, host: Host) -> Iterator[tuple[bool, int, int]]:
    return ((each >= host.room, each, index) for each in range(share, host.high))
