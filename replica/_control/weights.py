"""Pauses a replica's engine, puts it to sleep and changes its weights, until it is as the mesh wants it."""

import asyncio
import logging
import time
from copy import copy

from dpmesh._errors import one_line
from dpmesh._lifecycle import ASLEEP, DOZING, PAUSED
from dpmesh._tasks import first_of, wait_up_to
from dpmesh.replica._control.adapters import AdapterMemory
from dpmesh.replica._control.dozing import LOOK_INTERVAL_S, Dozing
from dpmesh.replica._engines.engine import Pausable, WeightsError
from dpmesh.replica._engines.fingerprint import fingerprint
from dpmesh.replica._serving.admission import Admission
from dpmesh.replica._serving.moves import Moves
from dpmesh.v1 import weights_pb2 as pb
from dpmesh.v1.adapters_pb2 import AdapterOrder

_log = logging.getLogger(__name__)
STEP_LIMIT_S = 600.0  # for the engine to load, sleep or wake
_RETRY_INTERVAL_S = 30.0
_POLL_INTERVAL_S = 0.05
_PROMPT_ORDER_S = 2.0  # a first order that takes longer is from a new scheduler
_REJOIN_S = 3.0  # which needs so long to learn the version from the others
_UNREAD_GRACE_S = 1.0  # for which an answer that the engine has finished may hold up a pause
_REPORT_LAG_S = 0.2  # for a failure to reach the scheduler, before the replica exits


class WeightsReconciler:
    """Follows the `WeightsSpec` that `memory` holds. The replica serves only once it has heard one."""

    def __init__(
        self, admission: Admission, engine: Pausable, memory: AdapterMemory, moves: Moves, dozing: Dozing
    ) -> None:
        self._admission, self._engine, self._memory = admission, engine, memory
        self._moves, self._dozing = moves, dozing
        self._first_weights = admission.info.weights
        self._progress = pb.WeightsProgress(can_pause=True, can_sleep=engine.can_sleep)
        self._has = (0, 0)  # the version and the identity of its weights
        self._serial = 0
        self._trial = pb.WeightsTrial()
        self._found: tuple[int, str] = (0, "")  # the identity and the place that its last trial gave
        self._changed, self._tried = asyncio.Event(), asyncio.Event()
        memory.on_order = self._hear
        memory.report(self._progress)

    def wake(self) -> None:
        """Requests wait for it. One that is giving up its GPU sleeps first, and is woken again."""
        if self._admission.is_asleep or not self._dozing.turn.is_wanted:
            self._dozing.wake()
            self._changed.set()

    async def run(self) -> str:
        """Returns the cause when the engine has failed to obey, and so is beyond use."""
        try:
            await first_of(self._keep_following(), self._keep_trying())
        except Exception as error:
            self._report(self._memory.weights.serial, f"its engine failed with {error!r}, and restarts")
            await asyncio.sleep(_REPORT_LAG_S)
        return f"it could not pause, sleep or load weights: {self._progress.error}"

    def _hear(self, order: AdapterOrder) -> None:
        self._trial = order.weights_trial
        self._tried.set()
        if self._serial != self._memory.weights.serial + 1:  # so the first order counts, even if it is empty
            self._serial = self._memory.weights.serial + 1
            self._dozing.wake()
            self._changed.set()

    async def _keep_trying(self) -> None:
        while await self._tried.wait():
            self._tried.clear()
            if (trial := copy(self._trial)).id not in (0, self._progress.trial.id):
                try:
                    place, trial.identity = await self._engine.find_weights(trial.source)
                    self._found = trial.identity, place
                except WeightsError as error:
                    trial.error = one_line(str(error))
                self._progress.trial.CopyFrom(trial)
                self._memory.report(self._progress)

    async def _keep_following(self) -> None:
        await wait_up_to(self._changed, _PROMPT_ORDER_S)
        if not self._changed.is_set():
            await self._changed.wait()
            await asyncio.sleep(_REJOIN_S)
        while True:
            self._changed.clear()
            spec = copy(self._memory.weights)
            is_ordered = spec.paused or spec.receiving
            dozes = not is_ordered and self._dozing.is_due()
            if await self._follow(spec, dozes):
                await self._until_news(may_doze=not (is_ordered or dozes))

    async def _until_news(self, *, may_doze: bool) -> None:
        retry_at = time.monotonic() + _RETRY_INTERVAL_S
        while not self._changed.is_set() and not (self._progress.error and time.monotonic() >= retry_at):
            if may_doze and self._dozing.is_due():
                return
            await wait_up_to(self._changed, LOOK_INTERVAL_S if self._dozing.is_on else _RETRY_INTERVAL_S)

    async def _follow(self, spec: pb.WeightsSpec, dozes: bool) -> bool:
        """Returns False if another spec came while it waited for requests to end."""
        admission, error = self._admission, ""
        sleeps = dozes or (spec.sleep_level and not spec.weights_awake)
        rests = dozes or spec.paused or spec.receiving
        is_behind = spec.version and (spec.version, spec.identity) != self._has
        if not spec.weights_awake:  # or else a trainer is about to give it weights
            is_behind = is_behind or admission.has_dropped_weights
        if spec.paused and not (spec.sleep_level or spec.receiving or is_behind):
            sleeps = admission.is_asleep  # a pause is no reason to take a shared GPU
        if admission.is_mid_transfer and not spec.receiving:
            raise RuntimeError("a trainer began to send weights, and never finished")
        if rests or is_behind:
            state = DOZING if dozes else ASLEEP if spec.sleep_level else PAUSED
            admission.lifecycle.hold("weights", DOZING if admission.is_asleep and not rests else state)
            if not await self._stop(pb.PAUSE_MODE_WAIT if dozes else spec.mode):
                return False
        if sleeps and not admission.is_asleep:
            await self._sleep(spec.sleep_level or 1)
        elif admission.is_asleep and not sleeps:
            await self._dozing.turn.take()
            await asyncio.wait_for(self._engine.wake_weights(), STEP_LIMIT_S)
            admission.is_asleep = False
        if is_behind and not sleeps and not spec.receiving:
            try:
                await self._load(spec)
            except WeightsError as problem:
                admission.lifecycle.hold("weights", PAUSED)
                error = str(problem)
        if not (rests or error):
            if admission.is_stopped:
                await asyncio.wait_for(self._engine.resume(), STEP_LIMIT_S)
                admission.is_stopped = False
                self._dozing.wake()
            admission.lifecycle.hold("weights", None)
        self._moves.is_stranded = bool(error)
        self._report(spec.serial, error)
        return True

    async def _stop(self, mode: pb.PauseMode.ValueType) -> bool:
        admission, engine, idle_s = self._admission, self._engine, 0.0
        is_waiting = mode == pb.PAUSE_MODE_ABORT or (mode != pb.PAUSE_MODE_KEEP and not admission.is_stopped)
        while is_waiting and not admission.empty.is_set() and idle_s < _UNREAD_GRACE_S:
            if self._changed.is_set():
                return False
            if mode == pb.PAUSE_MODE_ABORT:
                await engine.abort_all()  # again and again, since a request may still be on its way there
            await wait_up_to(admission.empty, _POLL_INTERVAL_S)
            idle_s = 0 if admission.has_sequences() else idle_s + _POLL_INTERVAL_S
        if not admission.is_stopped:
            admission.is_stopped = True
            await asyncio.wait_for(engine.pause(), STEP_LIMIT_S)
        return True

    async def _sleep(self, level: int) -> None:
        self._admission.is_asleep = True
        await asyncio.wait_for(self._engine.sleep(level), STEP_LIMIT_S)
        self._admission.has_dropped_weights |= level > 1
        self._admission.cache_cleared()
        self._dozing.turn.give_up()

    async def _load(self, spec: pb.WeightsSpec) -> None:
        admission, engine = self._admission, self._engine
        if spec.source or not spec.version:
            place = await self._find(spec) if spec.version else None
            await asyncio.wait_for(engine.load_weights(place), STEP_LIMIT_S)
        elif not admission.has_trainers_weights:
            raise WeightsError("it lacks the weights that a trainer sent, and waits for the next update")
        admission.has_dropped_weights = admission.has_trainers_weights = False
        if spec.version:
            await asyncio.wait_for(engine.take_version(spec.version), STEP_LIMIT_S)
            self._has, info = (spec.version, spec.identity), admission.info
            info.weight_version, info.source = spec.version, spec.source or info.source
            info.weights = (
                fingerprint(self._first_weights, spec.lineage) if spec.lineage else self._first_weights
            )
            admission.cache_cleared()
            for reply in self._moves.replies:
                reply.journal.run_on(spec.version)
            _log.info("serving version %d of the weights", spec.version)

    async def _find(self, spec: pb.WeightsSpec) -> str:
        (identity, place), self._found = self._found, (0, "")
        if not place or identity != spec.identity:
            place, identity = await self._engine.find_weights(spec.source)
        if spec.identity not in (0, identity):
            raise WeightsError(f"the files at {spec.source} are not those of version {spec.version}")
        return place

    def _report(self, serial: int, error: str) -> None:
        if error and one_line(error) != self._progress.error:
            _log.warning("this replica takes no requests: %s", one_line(error))
        self._progress.serial, self._progress.error = serial, one_line(error)
        self._memory.report(self._progress)
