"""Which replica should take a request now, if any. A policy only proposes; the core queues."""

from collections.abc import Callable, Iterable

from dpmesh.scheduler._member import Member, Need

Policy = Callable[[Iterable[Member], Need], Member | None]


def has_room(member: Member, need: Need) -> bool:
    """Whether the replica could start the request in its next step or the one after."""
    if need.sequences == 0 or member.sequences == 0:
        return True
    capacity = member.info.capacity
    # The estimate may be far too high, and must not hold the queue until a replica is empty.
    kv_tokens = min(need.prompt_tokens, capacity.max_model_len * need.sequences, capacity.kv_tokens // 2)
    free_kv_tokens = capacity.kv_tokens * (1 - member.kv_share) - member.queued_tokens
    return (
        member.seq_headroom >= min(need.sequences, capacity.max_num_seqs)
        and member.queued_tokens < capacity.max_num_batched_tokens
        and (free_kv_tokens >= kv_tokens or not capacity.kv_tokens)
    )


def least_loaded(members: Iterable[Member], need: Need) -> Member | None:
    with_room = (member for member in members if has_room(member, need))
    return min(with_room, key=lambda member: (sum(member.shares()), member.last_turn), default=None)


def round_robin(members: Iterable[Member], need: Need) -> Member | None:
    with_room = (member for member in members if has_room(member, need))
    return min(with_room, key=lambda member: member.last_turn, default=None)


POLICIES: dict[str, Policy] = {"least-loaded": least_loaded, "round-robin": round_robin}
