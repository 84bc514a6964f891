"""Notices an engine that is dead, frozen or failing. A busy engine must step, and an idle one is probed."""

import asyncio
import logging
import math
import time
from contextlib import aclosing, suppress
from itertools import cycle

from dpmesh._errors import MeshError
from dpmesh._requests import new_request_id
from dpmesh._tasks import first_of, wait_up_to
from dpmesh.replica._engines.engine import Engine, Work
from dpmesh.replica._serving.admission import Admission
from dpmesh.v1.error_pb2 import INVALID_REQUEST
from dpmesh.v1.fleet_pb2 import Load
from dpmesh.v1.inference_pb2 import GenerateRequest, SamplingParams, TokenIds
from dpmesh.v1.replica_pb2 import HttpRequest

_log = logging.getLogger(__name__)
IDLE_PROBE_INTERVAL_S = 60.0
EXCUSE_LIMIT_S = 600.0
MAX_EJECTIONS = 5
_RETRY_PROBE_INTERVAL_S = 0.5
_TURNS_PER_LOOK = 4  # for the reason of a silence, which can mean reading thousands of folders
_SLOW_STEP_MARGIN = 4
_PREFILL_TOKENS_PER_STEP = 16  # that even a CPU computes in the time of its quickest step


class Stall:
    """Decides from the load alone, with no clock, whether a busy engine has stopped."""

    def __init__(self, timeout_s: float, max_num_batched_tokens: int) -> None:
        self._timeout_s = timeout_s
        self._step_tokens = max_num_batched_tokens
        self._last = Load()
        self._longest_step_s = 0.0
        self._quickest_step_s = math.inf
        self.stalled_s = 0.0

    def is_frozen(self, load: Load, elapsed_s: float) -> bool:
        if steps := load.steps - self._last.steps:
            if busy_s := load.busy_s - self._last.busy_s:  # vLLM also takes steps that compute nothing
                self._quickest_step_s = min(self._quickest_step_s, busy_s / steps)
            self._longest_step_s = max(self._longest_step_s, self.stalled_s)
            self._last, self.stalled_s = load, 0.0
        elif load.running or load.waiting:
            self.stalled_s += elapsed_s  # kept through idle spells, or impatient callers would hide a freeze
        prefill_steps = min(load.queued_tokens, self._step_tokens) / _PREFILL_TOKENS_PER_STEP
        prefill_s = prefill_steps * self._quickest_step_s if self._last.busy_s else 0
        return self.stalled_s > max(self._timeout_s, _SLOW_STEP_MARGIN * self._longest_step_s, prefill_s)


class _Status:
    """Keeps only the status of an HTTP reply."""

    status = 0

    def start(self, status: int, content_type: str, headers: object = ()) -> None:
        self.status = status

    def write(self, body: bytes, *, last: bool) -> None:
        if self.status >= 500:
            raise RuntimeError(body.decode(errors="replace"))


async def probe(engine: Engine) -> None:
    """Sends the engine a short real request, of whichever kind the model takes."""
    sampling = SamplingParams(max_tokens=2, temperature=0)
    request = GenerateRequest(token_ids=TokenIds(ids=[0]), sampling=sampling)
    try:
        async with aclosing(engine.generate(request, Work(new_request_id(), {}))) as responses:
            async for _ in responses:
                pass
    except MeshError as error:
        if error.reason != INVALID_REQUEST:
            raise
        embed = HttpRequest(path="/v1/embeddings", content_type="application/json", body=b'{"input": "a"}')
        with suppress(MeshError):
            await engine.http(embed, Work(new_request_id(), {}), _Status())


async def watch(engine: Engine, admission: Admission, stall_timeout_s: float) -> str:
    """Returns the cause when the engine is beyond use."""
    return await first_of(
        engine.wait_dead(),
        _until_frozen(engine, admission, stall_timeout_s),
        _keep_probing(engine, admission, stall_timeout_s),
    )


async def _until_frozen(engine: Engine, admission: Admission, timeout_s: float) -> str:
    stall, interval_s = Stall(timeout_s, engine.capacity.max_num_batched_tokens), min(0.5, timeout_s / 10)
    # Time is counted in turns of this loop, so a pause of this whole process is not held against the engine.
    excused_s, turns = 0.0, cycle(range(_TURNS_PER_LOOK))
    while not stall.is_frozen(engine.load(), interval_s):
        if admission.is_stopped:
            stall.stalled_s = 0.0
        if not stall.stalled_s:
            excused_s = 0.0
        elif stall.stalled_s > 4 * interval_s and excused_s < EXCUSE_LIMIT_S and not next(turns):
            try:
                if reason := await asyncio.wait_for(engine.explain_silence(), timeout_s / 5):
                    _log.log(logging.DEBUG if excused_s else logging.INFO, "no step, since %s", reason)
                    excused_s, stall.stalled_s = excused_s + stall.stalled_s - interval_s, interval_s
            except TimeoutError:  # a disk that hangs is no excuse
                stall.stalled_s += timeout_s / 5
        await asyncio.sleep(interval_s)
    return f"it froze: no step for {stall.stalled_s:.0f} s, with work to do"


async def _keep_probing(engine: Engine, admission: Admission, give_up_s: float) -> str:
    while True:
        steps = engine.load().steps
        await wait_up_to(admission.failing, IDLE_PROBE_INTERVAL_S)
        if admission.is_stopped:
            await asyncio.sleep(_RETRY_PROBE_INTERVAL_S)
            continue
        if engine.load().steps != steps and not admission.failing.is_set():
            continue
        if admission.ejections >= MAX_EJECTIONS:
            return f"it keeps failing requests: it has left rotation {MAX_EJECTIONS} times with no success"
        if admission.failing.is_set():
            await asyncio.sleep(_RETRY_PROBE_INTERVAL_S * 2 ** (admission.ejections - 1))
        began = time.monotonic()
        while problem := await _problem(engine):
            if not admission.failing.is_set():
                _log.warning("the engine fails its probe: %s", problem)
            admission.eject()
            if time.monotonic() - began > give_up_s:
                return f"it keeps failing: {problem}"
            await asyncio.sleep(_RETRY_PROBE_INTERVAL_S)
        admission.readmit()


async def _problem(engine: Engine) -> str | None:
    try:
        await probe(engine)
    except Exception as error:
        return repr(error)
    return None
