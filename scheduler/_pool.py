"""The replicas that answer to one model name, and which of them to consider for a request."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice

from dpmesh.scheduler._history import History
from dpmesh.scheduler._member import Member
from dpmesh.scheduler._outlook import Outlook
from dpmesh.scheduler._speed import Speed
from dpmesh.scheduler._target import Target
from dpmesh.scheduler._ticket import Ticket

MAX_CANDIDATES = 16  # so that an assignment costs the same in a fleet of any size
MAX_HOMES = 1 << 20
_HOMES_PER_PROMPT = 4
ALIKE = 1.25  # speeds or costs within this ratio may differ only by noise
_SECOND_CHANCE_S = 10.0  # of idleness, after which a slow replica is measured afresh


class Pool:
    def __init__(self, speed: Speed) -> None:
        self.members: dict[str, Member] = {}
        self.history = History()
        self.target = Target(speed)
        self.heartbeat_interval_s = 0.0
        self._eager_reviews = 16
        self._ready: list[Member] | None = None
        self._open: OrderedDict[Member, None] = OrderedDict()  # may have room; considered in turn
        self._homes: OrderedDict[int, str] = OrderedDict()  # the replica that a prefix was last sent to

    @property
    def ready(self) -> list[Member]:
        if self._ready is None:
            self._ready = [member for member in self.members.values() if member.ready]
        return self._ready

    def changed(self, member: Member) -> None:
        """It has come, gone or changed its state."""
        self._ready = None
        self._open.pop(member, None)
        self.offer(member)

    def offer(self, member: Member) -> None:
        """It may have gained room."""
        if member.ready and self.members.get(member.id) is member:
            self._open[member] = None
            if not member.sequences:
                self._open.move_to_end(member, last=False)

    def review(self, heartbeat_interval_s: float, now: float) -> None:
        self.heartbeat_interval_s = heartbeat_interval_s
        if known := [member.speed for member in self.ready if member.speed.samples]:
            self.target.speed = sorted(known, key=lambda speed: speed.base_s)[len(known) // 4]
            usual = self.target.speed
            for member in self.ready:
                # One that was slow while it warmed up would otherwise never get the work that shows it fast.
                shunned = not member.sequences and now - member.step_began_at > _SECOND_CHANCE_S
                slow = (
                    member.speed.prefill_s(0, 1) > ALIKE * usual.prefill_s(0, 1)
                    or member.speed.base_s > ALIKE * usual.base_s
                )
                if not member.speed.samples or (shunned and slow):
                    member.speed, member.outlook = Speed(like=usual), None

    def outlook(self, member: Member) -> Outlook:
        if member.outlook is None:
            member.outlook = Outlook(member, self.target.token_s, self.heartbeat_interval_s)
        return member.outlook

    def cold_prefill_s(self, ticket: Ticket) -> float:
        return self.target.speed.prefill_s(0, ticket.prompt_tokens * self.history.token_scale)

    def allowed(self, ticket: Ticket, members: Sequence[Member]) -> Sequence[Member]:
        """Without those that have failed it, unless no other is ready."""
        if not ticket.avoid:
            return members
        for choices in (members, self.ready):
            if others := [member for member in choices if member.info.incarnation not in ticket.avoid]:
                return others
        return members

    def candidates(self, ticket: Ticket, also: Member | None) -> Sequence[Member]:
        """In a large pool: those that have its prefix, and the next few that have room."""
        if len(self.ready) <= MAX_CANDIDATES:
            return self.allowed(ticket, self.ready)
        homes = dict.fromkeys(map(self._homes.get, reversed(ticket.hashes)))
        names = islice(filter(None, homes), _HOMES_PER_PROMPT)
        found = dict.fromkeys(map(self.members.get, [also.id if also else "", ticket.waits_for, *names]))
        for _ in range(len(self._open)):
            if len(found) > MAX_CANDIDATES:
                break
            member, _ = self._open.popitem(last=False)
            if self.outlook(member).open:
                self._open[member] = found[member] = None
        return self.allowed(ticket, [member for member in found if member and member.ready] or self.ready[:1])

    def note_lease(self, ticket: Ticket, member: Member) -> None:
        if len(self.ready) > MAX_CANDIDATES:
            for key in ticket.hashes:
                self._homes[key] = member.id
                self._homes.move_to_end(key)
            while len(self._homes) > MAX_HOMES:
                self._homes.popitem(last=False)

    def note_first_token(self, ticket: Ticket, now: float) -> None:
        if self._eager_reviews:  # so that replicas yet to be tried do not look slower than the first
            self._eager_reviews -= 1
            self.review(self.heartbeat_interval_s, now)
        if ticket.sequences == 1:
            self.history.note_prompt(ticket.prompt_tokens, ticket.tokens)

    def note_end(self, ticket: Ticket, member: Member) -> None:
        self.history.note_output(ticket.prompt_tokens, ticket.output_tokens)
        if not ticket.batch:
            running = len(member.decoding) * len(self.ready)
            self.target.note_end(member.heard_at - ticket.first_token_at, ticket.output_tokens, running)
