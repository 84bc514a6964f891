"""`dpctl explain`: one request's attempts, in words or as JSON."""

from argparse import Namespace

from google.protobuf.message import Message

from dpmesh._cli import access, tables
from dpmesh._cli.tables import duration
from dpmesh._errors import StartError, one_line
from dpmesh.client._health import move_name
from dpmesh.v1 import explain_pb2 as pb
from dpmesh.v1.error_pb2 import ErrorReason

_COLUMNS = {
    "": "{mark}",
    "REPLICA": "{replica_id}",
    "COST": "{cost:.3f}",
    "HARM": "{harm:.5}",
    "CACHED": "{cached_tokens}",
    "PREFILL-AHEAD": "{wait}",
    "OWN-PREFILL": "{prefill}",
    "SEQUENCES": "{sequences}",
    "DELAY+AFFINITY+PACE": "{delay_cost:.3f} + {affinity_cost:.3f} + {pace_cost:.3f}",
}
_CHOICES = {
    pb.CHOICE_LOWEST_SCORE: "it had the lowest cost plus harm",
    pb.CHOICE_LONGEST_IDLE: "idle replicas of about the same cost take turns",
    pb.CHOICE_IDLE_IS_SOONER: "it was idle, and waiting for a better replica would have taken longer",
    pb.CHOICE_IN_TURN: "it was next in turn, under --policy round-robin",
    pb.CHOICE_MOST_ROOM: "it had the most room to spare",
    pb.CHOICE_SOONEST_END: "of those that decode, it would finish the answer soonest",
}
_MOVES = {
    "drain": "its replica was being emptied",
    "shutdown": "its replica was about to stop",
    "kv_cache": "its replica was running out of KV cache",
    "spread": "another replica had far less to do",
    "hand_over": "its replica was only to prefill it",
}
_ENDINGS = {
    pb.OUTCOME_QUEUED: "It is still in the queue.",
    pb.OUTCOME_ABANDONED: "Its caller left while it was in the queue.",
    pb.OUTCOME_RUNNING: "It is still running.",
    pb.OUTCOME_REPLICA_LOST: "Its replica was lost.",
    pb.OUTCOME_MOVED: "It was moved to another replica.",
}


async def explain(args: Namespace) -> None:
    async with access.control(args) as control:
        attempts = await control.explain(args.id)
        if not attempts and args.id.startswith(("chatcmpl-", "cmpl-")):  # the id in an answer's body
            attempts = await control.explain(args.id.split("-")[1])
    if not attempts:
        raise StartError(
            f"the scheduler remembers no request {args.id!r}: it keeps the latest 10,000 and 10,000 older "
            "slow ones, and none from before its start"
        )
    if args.output == "json":
        return tables.show_json([_row(attempt) for attempt in attempts])
    for number, attempt in enumerate(attempts, 1):
        retried = number < len(attempts) and attempts[number].retry
        noun = "Attempt" if any(each.retry for each in attempts) else "Request"  # callers can reuse an id
        title = f"{noun} {number} of {len(attempts)}" if len(attempts) > 1 else "Request"
        print("\n" * (number > 1) + one_line(f"{title}, {duration(attempt.age_s)} ago: {_subject(attempt)}"))
        _show(attempt, retried)


def _subject(attempt: pb.Attempt) -> str:
    tenant = f", tenant {attempt.tenant}" if attempt.tenant else ""
    return f"{attempt.model}, {attempt.prompt_tokens} prompt tokens{tenant}{', batch' * attempt.batch}"


def _show(attempt: pb.Attempt, retried: bool) -> None:
    if why := _MOVES.get(move_name(attempt.move)):
        print(f"  Moved        after {attempt.output_tokens} output tokens, since {why}")
    late = ", and it could no longer meet its TTFT objective" if attempt.late else ""
    print(f"  Queued       {duration(attempt.queued_s)}{late}")
    if attempt.HasField("first_token_s"):
        cached = f"{attempt.cached_tokens} of {attempt.prompt_tokens} prompt tokens cached"
        print(f"  First token  {duration(attempt.first_token_s)} later, with {cached}")
        if attempt.host_tokens or attempt.peer_tokens or attempt.fetch_s:
            print(f"  Cached       {_sources(attempt)}")
    if attempt.HasField("decoding_s"):
        print(f"  Decoding     {duration(attempt.decoding_s)}")
    if attempt.outcome == pb.OUTCOME_REFUSED:
        print(f"  The scheduler refused it: {ErrorReason.Name(attempt.refusal).lower()}.")
    elif ending := _ENDINGS.get(attempt.outcome, "Its replica failed or refused it." * retried):
        print(f"  {ending}")
    elif not attempt.HasField("first_token_s"):
        print("  Its lease ended before any token, or was never used.")
    if attempt.choice in _CHOICES:
        slo = f"TTFT {duration(attempt.slo_ttft_s)} plus prefill, TPOT {duration(attempt.slo_tpot_s)}"
        print(f"  SLO          {slo}, with an error budget of {attempt.error_budget:.0f} requests")
        if attempt.choice not in (pb.CHOICE_MOST_ROOM, pb.CHOICE_SOONEST_END):  # which weigh no costs
            tokens = attempt.common_tokens
            common = f"; the first {tokens} tokens are common, so free" if tokens else ""
            print(f"  Costs        delay and affinity count {attempt.weight:g}x{common}")
        print(f"  Why there    {_CHOICES[attempt.choice]}")
    if attempt.candidates:
        rows = [
            _fields(each)
            | {
                "mark": "chosen" if index == 0 else " ",
                "harm": f"{each.harm:.3f}" if each.HasField("harm") else None,
                "wait": duration(each.wait_s),
                "prefill": duration(each.prefill_s),
                "fetch": _fetch(each),
            }
            for index, each in enumerate(attempt.candidates)
        ]
        fetches = {"FETCH": "{fetch}"} if any(row["fetch"] for row in rows) else {}
        tables.show(rows, _COLUMNS | fetches, "table")


def _sources(attempt: pb.Attempt) -> str:
    gpu = max(0, attempt.cached_tokens - attempt.host_tokens - attempt.peer_tokens)
    peer = (attempt.candidates and attempt.candidates[0].peer_id) or "a peer"
    fetched = f"{attempt.host_tokens} from host memory and {attempt.peer_tokens} from {peer}"
    return one_line(f"{gpu} tokens on the GPU; {fetched}, in {duration(attempt.fetch_s)}")


def _fetch(candidate: pb.Candidate) -> str | None:
    parts = [f"{candidate.host_tokens} from host"] * bool(candidate.host_tokens)
    parts += [f"{candidate.peer_tokens} from {candidate.peer_id}"] * bool(candidate.peer_tokens)
    return f"{' + '.join(parts)} in {duration(candidate.fetch_s)}" if parts else None


def _row(attempt: pb.Attempt) -> tables.Row:
    choice = pb.Choice.Name(attempt.choice) if attempt.choice in _CHOICES else ""
    return _fields(attempt) | {
        "outcome": pb.Outcome.Name(attempt.outcome).removeprefix("OUTCOME_").lower(),
        "refusal": ErrorReason.Name(attempt.refusal).lower() if attempt.refusal else None,
        "choice": choice.removeprefix("CHOICE_").lower() or None,
        "move": move_name(attempt.move) if attempt.move else None,
        "candidates": list(map(_fields, attempt.candidates)),
    }


def _fields(message: Message) -> tables.Row:
    """The message's fields by name, with None for one that is unset."""
    return {
        field.name: None
        if field.has_presence and not message.HasField(field.name)
        else getattr(message, field.name)
        for field in message.DESCRIPTOR.fields
    }
