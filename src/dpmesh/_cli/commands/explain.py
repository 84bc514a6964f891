"""`dpctl explain`: one request's attempts, in words or as JSON."""

from argparse import Namespace

from google.protobuf.message import Message

from dpmesh._cli import access, tables
from dpmesh._cli.tables import duration
from dpmesh._errors import StartError, one_line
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
}
_ENDINGS = {
    pb.OUTCOME_QUEUED: "It is still in the queue.",
    pb.OUTCOME_ABANDONED: "Its caller left while it was in the queue.",
    pb.OUTCOME_RUNNING: "It is still running.",
    pb.OUTCOME_REPLICA_LOST: "Its replica was lost.",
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
        title = f"Attempt {number} of {len(attempts)}" if len(attempts) > 1 else "Request"
        print("\n" * (number > 1) + one_line(f"{title}, {duration(attempt.age_s)} ago: {_subject(attempt)}"))
        _show(attempt, retried)


def _subject(attempt: pb.Attempt) -> str:
    tenant = f", tenant {attempt.tenant}" if attempt.tenant else ""
    return f"{attempt.model}, {attempt.prompt_tokens} prompt tokens{tenant}{', batch' * attempt.batch}"


def _show(attempt: pb.Attempt, retried: bool) -> None:
    late = ", too long to start in time, so others could go first" if attempt.late else ""
    print(f"  Queued       {duration(attempt.queued_s)}{late}")
    if attempt.HasField("first_token_s"):
        cached = f"{attempt.cached_tokens} of {attempt.prompt_tokens} prompt tokens cached"
        print(f"  First token  {duration(attempt.first_token_s)} later, with {cached}")
    if attempt.HasField("decoding_s"):
        print(f"  Decoding     {duration(attempt.decoding_s)}")
    if attempt.outcome == pb.OUTCOME_REFUSED:
        print(f"  The scheduler refused it: {ErrorReason.Name(attempt.refusal).lower()}.")
    elif ending := _ENDINGS.get(attempt.outcome, "Its replica failed or refused it." * retried):
        print(f"  {ending}")
    if attempt.candidates:
        rows = [
            _fields(each)
            | {
                "mark": "chosen" if index == 0 else " ",
                "harm": f"{each.harm:.3f}" if each.HasField("harm") else None,
                "wait": duration(each.wait_s),
                "prefill": duration(each.prefill_s),
            }
            for index, each in enumerate(attempt.candidates)
        ]
        tables.show(rows, _COLUMNS, "table")


def _row(attempt: pb.Attempt) -> tables.Row:
    return _fields(attempt) | {
        "outcome": pb.Outcome.Name(attempt.outcome).removeprefix("OUTCOME_").lower(),
        "refusal": ErrorReason.Name(attempt.refusal).lower() if attempt.refusal else None,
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
