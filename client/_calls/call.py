"""Carries one request: it finds a replica, starts there, and goes to another if that one fails or asks."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import nullcontext
from copy import copy
from hashlib import sha256
from http import HTTPStatus
from typing import Self

from dpmesh._errors import FullError, MeshError, invalid
from dpmesh._limits import MAX_MODEL_NAME_CHARS
from dpmesh.client._calls.departure import Departure, MovedError
from dpmesh.client._calls.retries import Retries, Setback
from dpmesh.client._calls.router import Router
from dpmesh.client._streams.link import Attempt, Sink, TokenCounts
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.lease_pb2 import Lease, Move, MoveReason
from dpmesh.v1.operations_pb2 import Route
from dpmesh.v1.replica_pb2 import Start
from dpmesh.v1.scheduler_pb2 import PRIORITY_BATCH, PRIORITY_INTERACTIVE, AssignRequest

_DELISTED_WITHIN_S = 2.0  # of a replica's death
_PRIORITIES = {"interactive": PRIORITY_INTERACTIVE, "batch": PRIORITY_BATCH}


def calling(
    router: Router,
    model: str,
    start: Start,
    timeout_s: float | None = None,
    *,
    priority: str = "interactive",
    order: int = 0,
    tenant: str = "",
    callers_id: str = "",
    only: Route | None = None,
    waited_s: float = 0,
) -> "Call":
    """Enter the result, which waits for the answer to begin. Leaving early, or the time limit, aborts it.

    A request that `only` one replica can answer goes straight there, and is not tried again. `waited_s`
    is the part of the time limit that has passed.
    """
    router.check_usable()  # first, since a forked child may have no event loop
    if len(model) > MAX_MODEL_NAME_CHARS:
        raise MeshError(reasons.MODEL_NOT_FOUND, f"model {model[:100]!r}… does not exist")
    if priority not in _PRIORITIES:
        raise invalid(f"priority {priority!r} is not interactive or batch")
    ask = AssignRequest(
        model=model,
        demand=start.demand,
        trace_context=start.trace_context,
        priority=_PRIORITIES[priority],
        order=order,
        tenant=tenant,
        can_move=True,
        request_id=f"{start.request_id} {callers_id}" if callers_id else start.request_id,
    )
    call = Call(router, start, ask, timeout_s, only)
    if waited_s:
        call.backdate(waited_s)
    return call


class Call:
    """Iterates over the parts of an answer, whichever replicas they come from."""

    def __init__(
        self, router: Router, start: Start, ask: AssignRequest, timeout_s: float | None, only: Route | None
    ) -> None:
        self.replica_id = ""  # the one that began the answer
        self.status = 0
        self.content_type = ""
        self.headers: Sequence[tuple[bytes, bytes]] = ()
        self.expected_cached_tokens = 0
        self.sink: Sink | None = None  # gets the parts that arrive while the reader waits for one
        self._router = router
        self._start = self._whole = start  # they differ for a slice of a wide request
        self._suspects_turn: asyncio.Lock | None = None  # slices that may kill engines retry one at a time
        self._ask = ask
        self._prompt_tokens = ask.demand.prompt_tokens
        self._asked_at = time.monotonic()
        self._timeout_s = timeout_s
        self._deadline = None if timeout_s is None else asyncio.get_running_loop().time() + timeout_s
        self._only = only and Lease(replica_id=only.replica_id, address=only.address)
        self._timer: asyncio.TimerHandle | None = None
        self._retries = Retries()
        self._lost: Sequence[tuple[int, float]] = ()  # incarnations, and when, since it last had output
        self._attempt: Attempt | None = None
        self._departure: Departure | None = None

    def backdate(self, by_s: float) -> None:
        self._asked_at -= by_s
        self._deadline = self._deadline and self._deadline - by_s

    def sliced(self, start: Start, *, first: bool) -> "Call":
        """A call for a slice of this request, with its terms, its time limit and its quarantine."""
        ask = copy(self._ask)
        ask.demand.CopyFrom(start.demand)
        ask.later_slice = not first
        call = Call(self._router, start, ask, self._timeout_s, None)
        call._whole, call._asked_at, call._deadline = self._start, self._asked_at, self._deadline
        call._suspects_turn = self._suspects_turn = self._suspects_turn or asyncio.Lock()
        return call

    @property
    def usage(self) -> TokenCounts | None:
        """None until the whole answer has arrived."""
        return self._attempt.usage if self._attempt else None

    @property
    def lease(self) -> Lease:
        """That of the latest attempt."""
        return self._start.lease

    @property
    def progress(self) -> int:
        """A number that changes whenever a part arrives."""
        return self._attempt.progress if self._attempt else 0

    @property
    def parts(self) -> int:
        """How many have arrived, from all replicas."""
        return self._attempt.parts if self._attempt else 0

    @property
    def first_part(self) -> bytes:
        """The next that the reader will get, if it has arrived."""
        return self._attempt.peek() if self._attempt else b""

    async def __aenter__(self) -> Self:
        if self._timeout_s and self._deadline:
            self._timer = asyncio.get_running_loop().call_at(self._deadline, self.abort, self.timed_out())
        try:
            attempt = await self._next_attempt(None)
        except BaseException:
            await self.__aexit__()
            raise
        self.replica_id = attempt.replica_id
        self.status, self.content_type, self.headers = attempt.status, attempt.content_type, attempt.headers
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.close()
        if self._timer:
            self._timer.cancel()
        if self._departure:
            await self._departure.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        assert self._attempt
        try:
            await self._attempt.wait(self.sink)
        except MeshError as error:
            await self._next_attempt(error)
        if (part := self._attempt.take()) is None:
            raise StopAsyncIteration
        return part

    def abort(self, error: MeshError | None = None) -> None:
        if self._attempt:
            self._attempt.abort(error)

    def close(self) -> None:
        if self._attempt:
            self._attempt.on_advice = None  # or the two would make a cycle
            self._attempt.close()
            self._router.backlog.advance()

    def timed_out(self) -> MeshError:
        return MeshError(reasons.TIMED_OUT, f"the answer was not complete after {self._timeout_s:g} s")

    async def _next_attempt(self, error: MeshError | None) -> Attempt:
        """Returns when an attempt has output. `error` is what ended the one before."""
        turn = None
        try:
            async with nullcontext() if self._deadline is None else asyncio.timeout_at(self._deadline):
                while True:
                    lease = await self._end_attempt(error) if error else self._only
                    if error and not isinstance(error, MovedError):
                        await self._recover(error)
                        if self._suspects_turn and self._retries.is_suspect and not turn:
                            await self._suspects_turn.acquire()
                            turn = self._suspects_turn
                    self._attempt = None
                    await self._router.open()
                    self._refuse_if_quarantined()
                    self._update_ask(is_retry=bool(error or self._ask.avoid))
                    try:
                        if lease:
                            self._attempt = self._router.send_to(lease, self._start)
                        else:
                            self._attempt = await self._router.send(self._ask, self._start)
                        if not self._ask.output_tokens:  # the usage is that of the replica that began
                            self.expected_cached_tokens = self._start.lease.cached_tokens
                        if not self._only:
                            self._attempt.on_advice = self._depart
                        if self._whole is not self._start:  # so that it no longer counts as queued
                            self._whole.lease.CopyFrom(self._start.lease)
                        await self._attempt.wait()
                    except MeshError as failure:
                        too_long = failure.reason == reasons.INVALID_REQUEST and self._leave_short_replica()
                        error = None if too_long else failure
                    else:
                        if self._attempt.status == HTTPStatus.BAD_REQUEST and self._leave_short_replica():
                            error = None
                            continue
                        self._retries.progressed()
                        self._lost = ()
                        self._router.directory.vouch(self._start.lease)
                        return self._attempt
        except TimeoutError:
            raise self.timed_out() from None
        finally:
            error = None  # its traceback holds this frame, and the cycle would hold the body
            if turn:
                turn.release()

    def _update_ask(self, *, is_retry: bool) -> None:
        ask, journal, waited_s = self._ask, self._start.journal, time.monotonic() - self._asked_at
        if self._timeout_s is not None:
            ask.timeout_s = max(0, self._timeout_s - waited_s)
        if is_retry:  # the scheduler hurries it
            ask.waited_s, ask.weights, ask.output_tokens = waited_s, journal.weights, len(journal.token_ids)
            self._start.demand.prompt_tokens = self._prompt_tokens + ask.output_tokens
            ask.demand.prompt_tokens = self._start.demand.prompt_tokens

    def _depart(self, reason: MoveReason.ValueType) -> None:
        attempt, lease = self._attempt, self._start.lease
        if attempt and (not self._departure or self._departure.has_failed):
            attempt.merge_journal()
            self._update_ask(is_retry=True)
            ask = copy(self._ask)
            ask.move.CopyFrom(Move(reason=reason, lease_id=lease.id, replica_id=lease.replica_id))
            self._departure = Departure(self._router, ask, attempt, self._start.journal)

    async def _end_attempt(self, error: MeshError) -> Lease | None:
        """Returns the lease that a move has got."""
        if self._attempt:
            self._attempt.on_advice = None
        if len(self._start.journal.token_ids) > self._ask.output_tokens:
            self._retries.progressed()  # though the caller of an unstreamed answer has seen none of it
        departure, lease = self._departure, None
        if departure:
            if isinstance(error, MovedError):
                self._router.on_move(departure.ask)
                self._start.isolate, lease = False, await departure.lease()
            await departure.close()
        self._departure = None
        return lease

    def _leave_short_replica(self) -> bool:
        """Prepares another attempt, if the replica that refused it has a shorter context than some other."""
        routes = self._router.directory.routes(self._ask.model)
        longest = max((route.max_model_len for route in routes), default=0)
        shorter = {route.incarnation for route in routes if route.max_model_len < longest}
        untried = shorter.difference(self._ask.avoid)
        if not self._attempt or self._only or self._start.lease.incarnation not in untried:
            return False
        self.close()
        self._ask.avoid.extend(untried)
        return True

    async def _recover(self, error: MeshError) -> None:
        """Prepares the next attempt, or raises: a copy of `error`, since the original would make a cycle."""
        start, router, setback = self._start, self._router, self._classify(error)
        if self._attempt:
            router.failed(self._attempt, start.lease, setback)
            if setback not in (None, Setback.NO_ROOM):
                router.on_failed_attempt(self._ask, start.lease.replica_id, error)
            is_waiting = setback is Setback.NO_ROOM and not start.lease.id
            if not is_waiting and start.lease.incarnation not in self._ask.avoid:
                self._ask.avoid.append(start.lease.incarnation)
        is_stuck = setback is Setback.FAULT or error.reason == reasons.NO_REPLICA
        if is_stuck and start.journal.token_ids and not start.journal.delivered:
            start.journal.Clear()  # the caller has seen nothing, so it can start again
            setback = setback or Setback.NO_ROOM
        if setback is None:
            raise copy(error)
        if setback is Setback.LOST:
            self._note_loss()
        pause_s = self._retries.pause_after(setback)
        if self._retries.convicted:
            await router.quarantine(self._fingerprint())
            self._refuse_if_quarantined()
        if start.journal.delivered and not start.journal.can_continue:
            raise MeshError(error.reason, f"{error}, and this kind of stream cannot be continued elsewhere")
        if pause_s is None:
            never_reached = setback is Setback.NOT_STARTED and self._attempt
            raise MeshError(reasons.NO_REPLICA, error.message) if never_reached else copy(error)
        start.isolate = self._retries.isolate
        await asyncio.sleep(pause_s)

    def _note_loss(self) -> None:
        """The limit on losses is for a request that kills replicas, so those that are back do not count."""
        now, alive = time.monotonic(), self._router.directory.incarnations()
        back = [lost for lost in self._lost if lost[0] in alive and now - lost[1] > _DELISTED_WITHIN_S]
        for _ in back:
            self._retries.pardon()
        self._lost = [
            *(lost for lost in self._lost if lost not in back),
            (self._start.lease.incarnation, now),
        ]

    def _classify(self, error: MeshError) -> Setback | None:
        attempt = self._attempt
        if self._router.is_closed:
            raise self._router.closed_error()
        if self._only:
            return None
        if attempt is None:  # it got no replica
            return Setback.NOT_STARTED if self._router.may_find(self._ask.model, error) else None
        if error.reason == reasons.REPLICA_LOST and attempt.link.was_connected:
            deaths = {0: Setback.LOST, 1: Setback.DEATH_ALONE}
            # One that has no body is never blamed, since all such have one fingerprint.
            suspects = attempt.suspects if self._start.HasField("generate") or self._start.http.body else 0
            return deaths.get(suspects, Setback.DEATH_AMONG_OTHERS)
        if isinstance(error, FullError):
            return Setback.NO_ROOM
        if error.reason in (reasons.REPLICA_LOST, reasons.REPLICA_REFUSED):
            return Setback.NOT_STARTED
        return Setback.FAULT if error.reason == reasons.INTERNAL else None

    def _fingerprint(self) -> int:
        request = self._whole.http.body or self._whole.generate.SerializeToString(deterministic=True)
        return int.from_bytes(sha256(request).digest()[:8])

    def _refuse_if_quarantined(self) -> None:
        if self._router.has_quarantined() and self._router.is_quarantined(self._fingerprint()):
            raise MeshError(
                reasons.QUARANTINED,
                f"request {self._start.request_id} is refused: it, or one just like it, crashed or froze "
                "engines again and again within the last hour",
            )
