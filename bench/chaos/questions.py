"""Every shape of request that the sim engine can answer, and the part of each answer that may not change."""

from dpmesh.v1.inference_pb2 import GenerateRequest, SamplingParams
from tests.support.caller import CHAT, COMPLETIONS, Caller, joined

_SEEDED = {"temperature": 1, "seed": 3}
SAMPLINGS = (
    {},
    _SEEDED,
    {"n": 3, **_SEEDED},
    {"presence_penalty": 1, "frequency_penalty": 0.5},
    {"logprobs": 2, **_SEEDED},
    {"stop": [" the", "n 海", "r o"], "n": 2, **_SEEDED},
    {"min_tokens": 4, "max_tokens": 60},  # long enough that an unstreamed one has tokens to keep
)
DOORS = ("chat", "unstreamed chat", "completion", "unstreamed", "prompt list", "unstreamed list", "grpc")


async def ask(caller: Caller, door: str, number: int) -> object:
    prompt = f"Question {number}"
    sampling = {"temperature": 0, "max_tokens": 5 + number % 20, **SAMPLINGS[number % len(SAMPLINGS)]}
    if door == "grpc":
        request = GenerateRequest(model="m", text=prompt, sampling=SamplingParams(**sampling))
        responses = [response async for response in caller.stub.Generate(request)]
        ranks = sorted((o.index, p.sampled.rank) for r in responses for o in r.outputs for p in o.logprobs)
        texts = [joined(responses, index) for index in range(sampling.get("n", 1))]
        return texts, ranks, responses[-1].usage.completion_tokens
    path, body = (
        COMPLETIONS,
        {"model": "m", "prompt": [prompt, "And"] if "list" in door else prompt, **sampling},
    )
    if "chat" in door:
        path, body["messages"] = CHAT, [{"role": "user", "content": body.pop("prompt")}]
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]} if "logprobs" in body else {}
    if "unstreamed" in door:
        whole = await caller.json(path, **body)
        return whole["choices"], whole["usage"]["total_tokens"]
    *chunks, last, done = await caller.events(path, stream_options={"include_usage": True}, **body)
    envelopes = len({(chunk["id"], chunk["created"]) for chunk in (*chunks, last)})
    choices = sorted((choice for chunk in chunks for choice in chunk["choices"]), key=lambda c: c["index"])
    return choices, last["usage"]["total_tokens"], envelopes, done
