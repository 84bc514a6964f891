"""Refuses at arrival the interactive requests that an overloaded model would not serve in time."""

from dpmesh._slo import TAIL_FACTOR
from dpmesh.scheduler._fleet.names import ServedName
from dpmesh.scheduler._queueing.queue import ModelQueue
from dpmesh.scheduler._request import QueueEntry, Request
from dpmesh.v1.error_pb2 import QUEUE_FULL, Error

# How long a newcomer may expect to wait, in multiples of its TTFT limit. A burst may fill the queue nearly to
# the bound on the tail. One that does is overload, in which a long queue would only make every request late.
_BURST_LIMITS = 0.7 * TAIL_FACTOR
_BURST_STEPS = 250  # but no further past the limit than this, since all of that work will be late
_OVERLOAD_LIMITS = 0.5


def may_shed(request: Request, served: ServedName) -> bool:
    """Only an operator who has stated a TTFT would rather refuse a request than serve it late."""
    return "ttft_s" in served.pool.stated_slo and bool(served.ready) and not (request.batch or request.retry)


def burden(request: Request, served: ServedName) -> float:
    """The time that the request would take of one replica with full batches, over its own TTFT limit."""
    speed, load, match = served.pool.speed, next(iter(served.ready)).load, served.match(request)
    tokens, sequences = min(match.tokens, load.max_model_len * request.sequences), max(1, request.sequences)
    mean_output = served.history.mean_output(request.prompt_tokens)
    output_tokens = min(mean_output, request.max_output_tokens or load.max_model_len)
    context = tokens / sequences + output_tokens / 2
    batch = max(1, min(load.max_sequences, (load.kv_tokens or float("inf")) / max(1, context)))
    step_s = speed.base_s / batch + speed.decode_s(1, context)
    decode_s = request.sequences * output_tokens / load.tokens_per_step * step_s
    prefill_s = speed.prefill_s(min(tokens, match.longest_tokens), tokens)
    # With roles, the whole fleet goes no faster than the replicas of either.
    alone_s = max(prefill_s / len(served.starters), decode_s / len(served.finishers)) * len(served.ready)
    return max(prefill_s + decode_s, alone_s) / served.ttft_limit_s(request)


def shed(entry: QueueEntry, queue: ModelQueue, served: ServedName, now: float) -> Error | None:
    """Why a request that has just been queued should be refused instead, if it should."""
    pool, limit_s = served.pool, served.ttft_limit_s(entry.request)
    limits = queue.burden_ahead(entry) / (len(served.ready) * pool.mean_speed)
    # A queue that has not moved lately is behind streams that last longer than the usual ones.
    limits = max(limits, (now - queue.moved_at) / limit_s)
    burst_limits = min(_BURST_LIMITS, 1 + _BURST_STEPS * pool.speed.base_s / pool.slo.ttft_s)
    allowed = _OVERLOAD_LIMITS if now < pool.overloaded_until else burst_limits
    if limits <= allowed or entry.request.later_slice:
        return None
    pool.overloaded_until = now + pool.slo.ttft_s
    pool.pacing.begin(now, pool.slo.ttft_s)
    message = (
        f"model {entry.request.model!r} is overloaded: the request would wait about "
        f"{limits * limit_s:.2g} s, and its TTFT limit is {limit_s:.2g} s; retry shortly, "
        "or send it with batch priority"
    )
    return Error(reason=QUEUE_FULL, message=message)
