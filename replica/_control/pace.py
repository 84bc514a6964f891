"""When a replica sends a heartbeat. The simulator follows the same rule."""

from dpmesh.v1.fleet_pb2 import Load

IDLE_INTERVAL_S = 1.0
# After a change, so that the request or the token that caused it is on its way first.
LAG_S = 0.001
# The scheduler can foresee steps that only decode, and a heartbeat costs a replica as much as three tokens.
_DECODING_INTERVAL_S = 0.1


def step_is_news(reported: Load, reported_ago_s: float) -> bool:
    """For a step in which no request began or ended."""
    return reported_ago_s >= _DECODING_INTERVAL_S or reported.queued_tokens > 0
