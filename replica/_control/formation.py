"""Works out what one rank should conclude from its group's states. It has no network and no clock."""

from collections import Counter
from collections.abc import Sequence

from dpmesh.replica._engines.fingerprint import fingerprint
from dpmesh.v1.groups_pb2 import RankState

VANISHED_LIMIT_S = 2.0  # for a rank that left a scheduler which is still there
RETURN_LIMIT_S = 15.0  # for one that has yet to find a new scheduler, or may have moved to a standby


class Formation:
    """One rank's view of its group. It waits for all, and then shares the fate of exactly those processes."""

    def __init__(self, own: RankState) -> None:
        self.own = own
        self.vanished_limit_s = VANISHED_LIMIT_S
        self.peers: dict[int, RankState] = {}  # by incarnation, once formed; as each was last heard
        self.rendezvous = ""  # once formed
        self.waiting_for = "the scheduler"
        self._present: set[int] | None = None  # None while the scheduler is away
        self._seen: set[int] = set()  # through this scheduler
        self._absent_s: dict[int, float] = {}

    @property
    def peers_ready(self) -> bool:
        vanished = self._seen - (self._present or set())
        return bool(self.peers) and all(p.ready and key not in vanished for key, p in self.peers.items())

    @property
    def peers_empty(self) -> bool:
        return all(peer.empty for peer in self.peers.values())

    def hear(self, ranks: Sequence[RankState] | None) -> None:
        """None says that the scheduler is away, which says nothing about the group."""
        if ranks is None:
            self._present, self._seen, self._absent_s = None, set(), {}
            return
        others = [rank for rank in ranks if rank.incarnation != self.own.incarnation]
        self._present = {rank.incarnation for rank in others}
        if not self.peers:
            self._form(others)
        self._seen |= self._present & self.peers.keys()
        for rank in others:
            if rank.incarnation in self.peers:
                self.peers[rank.incarnation] = rank
                self._absent_s.pop(rank.incarnation, None)
                self._follow(rank)
        ids = {rank.replica_id for rank in others}
        for key, peer in self.peers.items():
            if key not in self._present and peer.stopping and key in self._seen:
                self._fail(f"{name(peer)} has stopped")
            elif key not in self._present and peer.replica_id in ids:
                self._fail(f"{name(peer)} has restarted")

    def tick(self, elapsed_s: float) -> None:
        for key in self.peers.keys() - self._present if self._present is not None else ():
            self._absent_s[key] = self._absent_s.get(key, 0) + elapsed_s
            if self._absent_s[key] > (self.vanished_limit_s if key in self._seen else RETURN_LIMIT_S):
                self._fail(f"{name(self.peers[key])} is gone")

    def _form(self, others: list[RankState]) -> None:
        own, ranks = self.own, [self.own, *others]
        formation = fingerprint(sorted(rank.incarnation for rank in ranks))
        counts = Counter(rank.rank.index for rank in ranks)
        if odd := [r for r in others if (r.model, r.rank.size) != (own.model, own.rank.size)]:
            self.waiting_for = f"{name(odd[0])} to leave: it has another model or size"
        elif old := [r for r in others if r.formation not in (0, formation)]:
            self.waiting_for = f"{name(old[0])} to exit: it started with other processes"
        elif twice := [index for index, count in counts.items() if count > 1]:
            self.waiting_for = f"one of the {counts[twice[0]]} processes that claim rank {twice[0]} to leave"
        elif missing := [str(index) for index in range(own.rank.size) if index not in counts]:
            self.waiting_for = f"rank {', '.join(missing[:8])}" + " and others" * (len(missing) > 8)
        else:
            own.formation, self.peers = formation, {rank.incarnation: rank for rank in others}
            self.rendezvous = next(rank.rendezvous for rank in ranks if rank.rank.index == 0)

    def _follow(self, peer: RankState) -> None:
        own = self.own
        own.drains = max(own.drains, peer.drains)
        own.stopping |= peer.stopping
        if peer.failure:
            self._fail(peer.failure, hopeless=peer.hopeless)
        elif peer.formation not in (0, own.formation):
            self._fail(f"{name(peer)} has started with other processes")
        elif own.weights and peer.weights not in (0, own.weights):
            message = f"{name(own)} and {name(peer)} have different weights; give every rank the same MODEL"
            self._fail(message, hopeless=True)

    def _fail(self, why: str, *, hopeless: bool = False) -> None:
        """The first cause stands, and is passed on as it is."""
        if not self.own.failure:
            self.own.failure, self.own.hopeless = why, hopeless


def name(state: RankState) -> str:
    return f"rank {state.rank.index} ({state.replica_id})"
