"""Lists each state of a replica once, with its properties and the states that may follow it.

fleet.proto says what each state means. Other modules ask for a property, and never list states themselves.
"""

from typing import TypeAlias

from dpmesh.v1.fleet_pb2 import ReplicaState, ReplicaStatus

State: TypeAlias = ReplicaState.ValueType

# Each property is the set of the states that have it. Only a READY replica takes requests.
AWAITED: set[State] = set()  # it serves or will return by itself, so its model's requests may queue
COMING: set[State] = set()  # its supervisor is bringing it up
WARMING: set[State] = set()  # its process runs, and has yet to load the model
HOLDS_WEIGHTS: set[State] = set()  # it has loaded the model and is sound, which is what a rollout waits for
SETTLED: set[State] = set()  # it is sound, and stays as it is until it is told otherwise
IN_DRAIN: set[State] = set()  # it was told to take no more requests
MAY_BE_DRAINING: set[State] = set()  # after a drain was ordered: it has requests left, or cannot be heard
STOPPABLE: set[State] = set()  # stopping it would cut no request that could still finish
STAYS_OUT: set[State] = set()  # it will take no request until an operator acts
FAULTY: set[State] = set()  # operators see it as broken
OUT_OF_TOUCH: set[State] = set()  # the scheduler cannot hear it or dial it, though a client might
EXITED: set[State] = set()  # its engine or its process has ended
RESTING: set[State] = set()  # its engine is stopped on purpose, so a queue says nothing of the load
CANNOT_START: set[State] = set()  # its starts keep failing

NEXT: dict[State, list[str]] = {}  # the names of the states that its replica or supervisor may report next


def _row(name: str, then: str, *properties: set[State]) -> State:
    state = ReplicaState.Value(f"REPLICA_STATE_{name.upper()}")
    NEXT[state] = then.split()
    for states in properties:
        states.add(state)
    return state


_ANY_TIME = "draining drained restarting unreachable"  # can befall a replica whatever it is doing
_RESTS = "asleep paused dozing"
_UNDRAINED = f"loading {_RESTS} unhealthy ready {_ANY_TIME}"

# When a replica has cause to be in several states, it reports the one that is highest here.
FAILED = _row("failed", "starting", STAYS_OUT, FAULTY, EXITED, CANNOT_START)
CRASH_LOOP = _row("crash_loop", "starting", FAULTY, EXITED, CANNOT_START)
RESTARTING = _row("restarting", "starting", AWAITED, COMING, FAULTY, EXITED)
PENDING = _row("pending", "starting restarting crash_loop failed", AWAITED, COMING)
STARTING = _row(
    "starting", "pending ready restarting crash_loop failed", AWAITED, COMING, WARMING, MAY_BE_DRAINING
)
# Only the scheduler says this.
UNRESPONSIVE = _row("unresponsive", "", AWAITED, STOPPABLE, FAULTY, OUT_OF_TOUCH, MAY_BE_DRAINING)
DRAINING = _row("draining", _UNDRAINED, HOLDS_WEIGHTS, IN_DRAIN, STAYS_OUT, MAY_BE_DRAINING)
DRAINED = _row("drained", _UNDRAINED, HOLDS_WEIGHTS, SETTLED, IN_DRAIN, STOPPABLE, STAYS_OUT)
UNREACHABLE = _row("unreachable", _UNDRAINED, FAULTY, OUT_OF_TOUCH)
LOADING = _row("loading", f"{_RESTS} unhealthy ready {_ANY_TIME}", AWAITED, COMING, WARMING, STOPPABLE)
ASLEEP, PAUSED, DOZING = (
    _row(
        name,
        f"{_RESTS.replace(name, '')} unhealthy ready {_ANY_TIME}",
        AWAITED,
        HOLDS_WEIGHTS,
        SETTLED,
        RESTING,
    )
    for name in _RESTS.split()
)
UNHEALTHY = _row("unhealthy", f"{_RESTS} ready {_ANY_TIME}", AWAITED, FAULTY)
READY = _row("ready", f"{_RESTS} unhealthy crash_loop {_ANY_TIME}", AWAITED, HOLDS_WEIGHTS, SETTLED)


def awaited_state(reported: ReplicaStatus) -> State:
    """To a waiting request, a crash loop in which the model keeps loading is a series of restarts."""
    return RESTARTING if reported.state == CRASH_LOOP and reported.last_launch_loaded else reported.state
