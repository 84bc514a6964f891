"""Whatever the cuts, a caller gets each event once and in order, and a replay may join deltas unnoticed."""

from hypothesis import given
from hypothesis import strategies as st

from dpmesh.replica._engines import journal as module
from dpmesh.replica._engines.journal import Journal
from dpmesh.v1 import replica_pb2 as pb

HELD, DOUBLE = 0, 1  # tokens that the parser holds back, or answers with a second event


def attempt(tokens, merged, cut):
    """Plays a replica until it has sent `cut` events. Returns those, and how many deltas it replayed."""
    journal, sent, held, calls = Journal(pb.Journal.FromString(merged.SerializeToString())), [], [], []
    journal.begin(faithful=True)

    def parse(token_ids):
        calls.append(token_ids)
        held.extend(token_ids)
        events = [] if token_ids[-1] == HELD else [held[:], *[["again"]] * (token_ids[-1] == DOUBLE)]
        for event in events:
            held.clear()
            if len(sent) < cut and journal.count_event():
                journal.flush(news := pb.Journal())
                merged.MergeFrom(news)
                sent.append(event)

    for delta in journal.replay(joining=True):
        parse(delta.token_ids)
    replayed = len(calls)
    for token in tokens[len(journal.earlier.token_ids) :]:
        journal.record([token])
        parse([token])
    return sent, replayed


runs = st.lists(st.tuples(st.integers(0, 200), st.sampled_from([HELD, DOUBLE, 2])), max_size=5)


@given(runs, st.lists(st.integers(1, 300), max_size=4))
def test_the_events_are_those_of_an_unbroken_stream(runs, cuts):
    tokens = [token for length, odd in runs for token in (*range(2, 2 + length), odd)]
    unbroken, _ = attempt(tokens, pb.Journal(), cut=10**6)
    merged = pb.Journal()
    assert [event for cut in (*cuts, 10**6) for event in attempt(tokens, merged, cut)[0]] == unbroken


def test_a_long_plain_stream_is_replayed_in_few_deltas():
    attempt(tokens := [2] * 10_000, merged := pb.Journal(), cut=9000)
    assert attempt(tokens, merged, cut=1)[1] < 9000 / 30


def test_a_journal_that_outgrows_its_limit_says_that_the_stream_cannot_continue(monkeypatch):
    monkeypatch.setattr(module, "MAX_JOURNAL_BYTES", 100)
    sent, _ = attempt([2] * 50, merged := pb.Journal(), cut=50)
    assert (len(sent), len(merged.token_ids), merged.can_continue) == (50, 20, False)
