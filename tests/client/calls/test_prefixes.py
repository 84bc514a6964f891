"""What the client tells the scheduler about a prompt, and where that sends it."""

import json
import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh.client._calls.demand import MAX_PREFIX_HASHES, demand_of_generate
from dpmesh.v1 import inference_pb2 as pb
from tests.client.calls.known import until_known
from tests.support.caller import CHAT, COMPLETIONS
from tests.support.demands import demand_of
from tests.support.local import FAST


def demand(path=COMPLETIONS, **body):
    return demand_of(path, json.dumps(body).encode())


def shared_tokens(one, other):
    theirs = set(other.prefix_hashes)
    return max(
        (end for key, end in zip(one.prefix_hashes, one.prefix_ends, strict=True) if key in theirs), default=0
    )


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@given(st.text(max_size=40), st.integers(0, 9000), st.text(max_size=40))
def test_a_longer_prompt_shares_all_but_a_small_tail_and_never_more_than_is_common(unit, times, more):
    short, long = demand(prompt=unit * times), demand(prompt=unit * times + "!" + more)
    assert short.prompt_tokens * 0.98 - 65 <= shared_tokens(long, short) <= short.prompt_tokens
    assert all(a <= b for a, b in pairwise([*long.prefix_ends, long.prompt_tokens]))


@pytest.mark.parametrize(
    ("path", "field"), [(CHAT, "messages"), ("/v1/messages", "messages"), ("/v1/responses", "input")]
)
def test_a_next_turn_shares_the_whole_of_the_last_however_short(path, field):
    first, second = (
        demand(path, **{field: turns("Hi")}),
        demand(path, **{field: turns("Hi", "Hello", "Why?")}),
    )
    assert shared_tokens(second, first) == first.prompt_tokens > 0


def test_a_chat_hashes_alike_over_http_and_grpc_and_in_any_key_order():
    typed = demand_of_generate(pb.GenerateRequest(model="m", chat=pb.Chat(messages=turns("Hi"))))
    assert (
        typed.prefix_hashes
        == demand(CHAT, model="m", messages=[{"content": "Hi", "role": "user"}]).prefix_hashes
    )


@pytest.mark.parametrize(
    "other",
    [
        {"model": "adapter"},
        {"cache_salt": "x"},
        {"tools": [{"name": "f"}]},
        {"messages": turns([{"image_url": "b"}])},
    ],
)
def test_another_adapter_salt_tool_or_image_shares_nothing(other):
    body = {"model": "m", "messages": turns([{"image_url": "a"}])}
    assert shared_tokens(demand(CHAT, **body), demand(CHAT, **body | other)) == 0


def test_the_hashes_are_bounded_and_the_size_is_still_whole():
    assert len(demand(prompt="a" * (16 << 20)).prefix_hashes) < 1000
    many = demand(CHAT, messages=turns(*["abcd"] * 5000))
    assert len(many.prefix_hashes) == MAX_PREFIX_HASHES
    assert many.prompt_tokens > 2 * many.prefix_ends[-1]


def words(rng, count):
    return "".join(rng.choices([" sea", " sky", " sun", " fog"], k=count))


async def over_http(caller, path, **body):
    async with caller.post(path, max_tokens=20, **body) as response:
        assert response.status == 200
        return response.headers["x-dpmesh-replica"]


async def over_grpc(stream):
    return [response async for response in stream][0].replica_id  # noqa: RUF015


DOORS = {
    "chat": lambda caller, texts: over_http(caller, CHAT, messages=turns(*texts)),
    "text": lambda caller, texts: over_http(caller, COMPLETIONS, prompt="".join(texts)),
    "token ids": lambda caller, texts: over_http(
        caller, COMPLETIONS, prompt=list("".join(texts)[2::4].encode())
    ),
    "grpc chat": lambda caller, texts: over_grpc(caller.client.chat(turns(*texts), max_tokens=20)),
    "grpc text": lambda caller, texts: over_grpc(caller.client.generate("".join(texts), max_tokens=20)),
}


@pytest.mark.slow
@pytest.mark.parametrize("door", DOORS)
async def test_each_turn_of_a_session_returns_to_its_replica_whatever_the_door(mesh, door):
    """One at a time, so that no timing decides it. The scenarios in virtual time have the crowds."""
    caller, rng = await until_known(await mesh.start(*FAST, replicas=3), 3), random.Random(5)
    system, paths = words(rng, 2000), {}
    sessions = [[words(rng, 500) for _ in range(3)] for _ in range(7)]
    for turn in (1, 2, 3):
        for number, texts in enumerate(sessions):
            paths.setdefault(number, set()).add(await DOORS[door](caller, [system, *texts[:turn]]))
            await caller.until_idle()
    assert all(len(path) == 1 for path in paths.values())
    assert len(set.union(*paths.values())) > 1
