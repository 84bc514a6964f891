"""Which requests are cut, and that the answers to the slices merge into the answer to the whole."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpmesh._bodies import to_json
from dpmesh.client._calls.merging import BodyMerge, EventMerge
from dpmesh.client._calls.prompts import as_list
from dpmesh.client._calls.slices import MAX_PROMPTS, MAX_SLICED_BYTES, MAX_SLICES, cut
from dpmesh.client._calls.starts import http_start
from tests.support.caller import CHAT, COMPLETIONS, HELLO

EMBEDDINGS = "/v1/embeddings"
LONG = "word " * 8000
TRICKY = '"choices":[{"index":7,"text":"\n\ndata: [DONE]\n\n海'


def sliced(path=COMPLETIONS, replicas=4, slots=1024, **body):
    starts = cut(http_start(path, to_json(body), {})[1], replicas, slots, str)
    return {piece: json.loads(start.http.body) for piece, start in starts.items()}


@pytest.mark.parametrize(
    ("request_", "shapes"),
    [
        ({"prompt": "a", "n": 256}, [(1, 64)] * 4),
        ({"path": CHAT, "messages": HELLO, "n": 256}, [(1, 64)] * 4),
        ({"prompt": [[n] * 300 for n in range(64)], "n": 8}, [(16, 8)] * 4),
        ({"prompt": ["a", "b"], "n": 64}, [(1, 32)] * 4),
        ({"prompt": list("abcde"), "n": 64}, [(5, 16)] * 4),
        ({"prompt": "a", "n": 8, "slots": 8}, [(1, 2)] * 4),
        ({"prompt": list("abcdefgh"), "slots": 8}, [(2, 1)] * 4),
        ({"prompt": ["a" + LONG, "b" + LONG]}, [(1, 1)] * 2),
        ({"prompt": LONG, "n": 80}, [(1, 40)] * 2),
        ({"prompt": "a", "n": 4096, "replicas": 100}, [(1, 4096 // MAX_SLICES)] * MAX_SLICES),
        ({"prompt": "a", "n": 256, "user": "u" * (MAX_SLICED_BYTES // 3)}, [(1, 128)] * 2),
        ({"path": EMBEDDINGS, "input": [f"{n} " * 200 for n in range(64)]}, [(16, 1)] * 4),
    ],
)
def test_a_wide_request_is_cut_evenly_into_as_many_slices_as_pay(request_, shapes):
    assert [(len(piece.prompts), len(piece.choices)) for piece in sliced(**request_)] == shapes


@pytest.mark.parametrize(
    "change",
    [
        {"replicas": 1},
        {"n": 8},
        {"n": 8, "slots": 8, "prompt": LONG},
        {"n": 1, "prompt": [f"{LONG}{n}" for n in range(64)], "max_tokens": 16},
        {"n": 3, "slots": 1},
        {"use_beam_search": True},
        {"prompt_embeds": "AAAA"},
        {"seed": -65},
        {"seed": 2**63 - 2},
        {"seed": "5"},
        {"n": "8", "prompt": ["a"] * 256},
        {"prompt": ["a", [1]] * 8},
        {"n": 1, "prompt": ["a"] * (MAX_PROMPTS + 1)},
        {"path": EMBEDDINGS, "n": None, "input": ["a"] * 256, "encoding_format": "bytes"},
        {"path": "/v1/chat/completions/batch", "messages": [HELLO] * 64},
    ],
    ids=lambda change: str(change)[:40],
)
def test_a_request_stays_whole_if_cutting_would_not_pay_or_would_change_the_answer(change):
    assert sliced(**{"prompt": "a", "n": 256} | change) == {}


def reply_to(body, created):
    """Numbers, seeds and counts as vLLM does."""
    prompts, seed = as_list(body["prompt"]), body["seed"]
    texts = [f"{p}{TRICKY}{seed not in (None, -1) and seed + i}" for p in prompts for i in range(body["n"])]
    prompt_tokens, output_tokens = sum(map(len, prompts)), sum(map(len, texts))
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens}
    usage |= {"total_tokens": prompt_tokens + output_tokens}
    usage |= {"completion_tokens_details": {"reasoning_tokens": len(texts)}}
    choices = [{"index": index, "text": text} for index, text in enumerate(texts)]
    return {"id": f"cmpl-{created}", "created": created, "choices": choices, "usage": usage}


def stream_of(reply):
    head = {"id": reply["id"], "created": reply["created"]}
    chunks = [head | {"choices": [choice]} for choice in reply["choices"]]
    chunks += [head | {"choices": reply["choices"]}, head | {"choices": [], "usage": reply["usage"]}]
    return b"".join(b"data: %b\n\n" % to_json(chunk) for chunk in chunks) + b"data: [DONE]\n\n"


def merged(merge, answers, rng):
    """Feeds the answers in turns, cut at random places."""
    out = b""
    while answers:
        piece, at = rng.choice(list(answers)), rng.randint(1, 400)
        out += merge.add(piece, answers[piece][:at])
        answers[piece] = answers[piece][at:]
        answers = {piece: rest for piece, rest in answers.items() if rest}
    return out + merge.finish()


@settings(max_examples=60)
@given(
    prompts=st.integers(1, 9),
    n=st.integers(4, 20),
    seed=st.sampled_from([None, -1, 0, 7, -100, 2**63 - 20]),
    replicas=st.integers(2, 9),
    shuffle=st.integers(),
)
def test_the_merged_answer_equals_the_whole_one_streamed_or_not(prompts, n, seed, replicas, shuffle):
    body, rng = (
        {"prompt": [f"p{i}" * (i + 1) for i in range(prompts)], "n": n, "seed": seed},
        random.Random(shuffle),
    )
    bodies = sliced(replicas=replicas, slots=1, **body)
    assert 2 <= len(bodies) <= replicas
    replies = {piece: reply_to(own, created) for created, (piece, own) in enumerate(bodies.items())}
    whole = merged(BodyMerge(list(bodies), "choices"), {p: to_json(r) for p, r in replies.items()}, rng)
    assert json.loads(whole) == reply_to(body, 0)

    stream = merged(EventMerge(), {piece: stream_of(reply) for piece, reply in replies.items()}, rng)
    *events, done, rest = stream.split(b"\n\n")
    *chunks, last = [json.loads(event.removeprefix(b"data: ")) for event in events]
    expected = reply_to(body, last["created"])
    assert (last, done, rest) == (expected | {"choices": []}, b"data: [DONE]", b"")
    assert {(chunk["id"], chunk["created"]) for chunk in chunks} == {(last["id"], last["created"])}
    choices = sorted((choice for chunk in chunks for choice in chunk["choices"]), key=lambda c: c["index"])
    assert choices[::2] == choices[1::2] == expected["choices"]
