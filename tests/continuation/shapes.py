"""The kinds of request that must survive a cut, and what an SDK makes of each one's answer."""

import json
import re
from contextlib import aclosing
from dataclasses import dataclass, field

import anthropic
import jsonschema
from google.protobuf.json_format import MessageToDict
from openai.lib.streaming.chat import ChatCompletionStreamState

MARK = "<file_sep>"  # the timed executor says what stands between two of these; a real model just reads it
MARK_ID = 5
_TEXT = {"type": "string", "maxLength": 16}
PLACE = {
    "type": "object",
    "properties": {"city": _TEXT, "country": _TEXT},
    "required": ["city", "country"],
    "additionalProperties": False,
}
_PLACE_JSON = '{"city": "東京 Tower", "country": "Japan"}'
_CALL = f'<tool_call>\n{{"name": "weather", "arguments": {_PLACE_JSON}}}\n</tool_call>'
_FUNCTION = {"name": "weather", "parameters": PLACE}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_SCHEMA = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
_SEEDED = {"temperature": 1, "seed": 7}
_THINKS = {"chat_template_kwargs": {"enable_thinking": True}}
_THOUGHT = "The question is about the sea, 海, so I should think of water first.</think>"
_ID = re.compile(r"(?<=[_-])[0-9a-f]{16,32}\b|(?<=msg_)\d{13}")
# These depend on what ran before, or on the clock.
_VARYING = {
    "created",
    "created_at",
    "signature",
    "input_tokens_details",
    "cachedTokens",
    "replicaId",
    "requestId",
}


@dataclass(frozen=True)
class Shape:
    door: str
    body: dict = field(default_factory=dict)
    says: str = ""
    streams: bool = True
    schema: dict | None = None  # of its text, or of its tool calls' arguments
    tokens: int = 32
    needs: str = ""  # what the mesh must be started with

    @property
    def question(self):
        return (
            f"Repeat this: {MARK}{self.says}{MARK}" if self.says else "Tell me a story about the sea. It was"
        )


def _held(door, says=_PLACE_JSON, schema=PLACE, streams=True, needs="", **body):
    return Shape(door, body, says, streams, schema, tokens=90, needs=needs)


SHAPES = {
    "chat": Shape("chat"),
    "completion": Shape("completion"),
    "typed": Shape("typed"),
    "seed": Shape("chat", _SEEDED),
    "presence penalty": Shape("chat", {"presence_penalty": 1.5}),
    "seed and frequency penalty": Shape("completion", {"frequency_penalty": 1, **_SEEDED}),
    "min tokens and bad words": Shape("chat", {"min_tokens": 30, "bad_words": ["the sea", "a small"]}),
    "logprobs": Shape("chat", {"logprobs": True, "top_logprobs": 2}, says="海と山 🌊🚂 and so on, and on"),
    "stop string": Shape(
        "chat", {"stop": ["five six seven"]}, says="one two three four five six seven eight"
    ),
    "n=2": Shape("chat", {"n": 2, **_SEEDED}),
    "n=3 with logprobs and stops": Shape(  # long enough to be moved twice on a busy machine
        "completion", {"n": 3, "logprobs": 1, "stop": [" a", "x"], "min_tokens": 8, **_SEEDED}
    ),
    "prompt list": Shape("completion", {"prompt": ["Once upon", "In the far north", "1, 2,"], "echo": True}),
    "prompt list, n=2": Shape("completion", {"prompt": ["Once upon", "The"], "n": 2, **_SEEDED}),
    "typed, n=2 with logprobs": Shape("typed", {"n": 2, "logprobs": 2, **_SEEDED}),
    "json_schema": _held("chat", response_format=_SCHEMA),
    "json_schema, seed and penalty": _held("chat", response_format=_SCHEMA, presence_penalty=1, **_SEEDED),
    "json_object": _held("chat", schema={"type": "object"}, response_format={"type": "json_object"}),
    "regex": Shape("chat", {"structured_outputs": {"regex": r"(\d{3}-[a-z]{4} ){4}end"}}, tokens=60),
    "automatic tools": Shape("chat", {"tools": _TOOLS}, says=f"I will look. {_CALL}{_CALL}", tokens=120),
    "strict tool": Shape(
        "chat", {"tools": [{"type": "function", "function": _FUNCTION | {"strict": True}}]}, _CALL, tokens=90
    ),
    "required tool": _held("chat", _CALL, tools=_TOOLS, tool_choice="required"),
    "named tool": _held(
        "chat", _CALL, tools=_TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}}
    ),
    "reasoning with a budget": Shape(
        "chat", {"thinking_token_budget": 12, **_THINKS}, f"{_THOUGHT}It is wet.", needs="reasoning"
    ),
    "reasoning, then json_schema": _held(
        "chat",
        _THOUGHT + _PLACE_JSON,
        needs="reasoning",
        response_format=_SCHEMA,
        thinking_token_budget=8,
        **_THINKS,
    ),
    "adapter": Shape("chat", {"model": "sql", **_SEEDED}, needs="adapter"),
    "responses": Shape("responses", {"include": ["message.output_text.logprobs"], "top_logprobs": 1}),
    "responses with a schema": _held(
        "responses", text={"format": {"type": "json_schema", "name": "p", "schema": PLACE}}
    ),
    "responses with a tool": _held(
        "responses", _CALL, tools=[{"type": "function", **_FUNCTION}], tool_choice="required"
    ),
    "messages": Shape("messages"),
    "messages with a tool": _held(
        "messages", _CALL, tools=[{"name": "weather", "input_schema": PLACE}], tool_choice={"type": "any"}
    ),
    "tokens in, tokens out": Shape("tokens", {"logprobs": 1, **_SEEDED}),
    "unstreamed chat": Shape(
        "chat", {"logprobs": True, "top_logprobs": 1, **_SEEDED}, streams=False, tokens=90
    ),
    "unstreamed prompt list, n=2": Shape(
        "completion",
        {"prompt": ["Once", "The"], "n": 2, "stop": ["z", "."], **_SEEDED},
        streams=False,
        tokens=90,
    ),
    "unstreamed echo with logprobs": Shape(
        "completion", {"echo": True, "logprobs": 1}, streams=False, tokens=90, needs="weights"
    ),
    "unstreamed required tools": _held(
        "chat", _CALL * 2, streams=False, tools=_TOOLS, tool_choice="required"
    ),
    "unstreamed responses": Shape("responses", streams=False, tokens=90),
    "unstreamed messages": Shape("messages", streams=False, tokens=90),
}
_LONG = " ".join(f"The {word} is wide and the tide comes in." for word in ["sea", "bay", "海", "gulf"] * 4)
_LONG_CALL = _CALL.replace("Japan", _LONG)
LONG_SHAPES = {
    "long reasoning, text and tool": Shape(
        "chat", {"tools": _TOOLS, **_THINKS}, f"{_LONG}</think>{_LONG}{_LONG_CALL}", tokens=600
    ),
    "long messages": Shape(
        "messages", {"tools": [{"name": "weather", "input_schema": PLACE}]}, _LONG + _LONG_CALL, tokens=600
    ),
}


async def answer(caller, shape):
    """The final object, with each random id replaced by its number in order of appearance."""
    numbers = {}
    text = json.dumps(await globals()[f"_{shape.door}"](caller, shape))
    text = _ID.sub(lambda found: str(numbers.setdefault(found[0], len(numbers))), text)
    return json.loads(text, object_hook=lambda fields: {k: v for k, v in fields.items() if k not in _VARYING})


def check_schema(shape, final):
    """An answer that ran out of tokens has nothing whole to check."""
    match shape.door:
        case "chat":
            (choice,) = final["choices"]
            calls, is_cut = choice["message"]["tool_calls"], choice["finish_reason"] == "length"
            texts = [c["function"]["arguments"] for c in calls] if calls else [choice["message"]["content"]]
        case "responses":
            is_cut, items = final["final"]["status"] != "completed", final["final"]["output"]
            texts = [item.get("arguments") or item["content"][0]["text"] for item in items]
        case _:
            is_cut, texts = (
                final["stop_reason"] == "max_tokens",
                [json.dumps(final["content"][-1].get("input"))],
            )
    for text in () if is_cut else texts:
        jsonschema.validate(json.loads(text), shape.schema)
    return not is_cut


def _options(shape, limit="max_tokens", **fixed):
    body = {"model": "m", "temperature": 0, limit: shape.tokens, **fixed, **shape.body}
    return {name: body.pop(name) for name in ("model", limit, *fixed)} | {"extra_body": body}


def _turns(shape):
    return [{"role": "user", "content": shape.question}]


def _one_envelope(chunks):
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1


async def _chat(caller, shape):
    options = _options(shape, messages=_turns(shape))
    if not shape.streams:
        return (await caller.openai.chat.completions.create(**options)).model_dump()
    stream = await caller.openai.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    state, chunks = ChatCompletionStreamState(), [chunk async for chunk in stream]
    _one_envelope(chunks)
    for chunk in chunks:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.model_dump(warnings=False)


async def _completion(caller, shape):
    options = _options(shape, prompt=shape.question)
    if not shape.streams:
        return (await caller.openai.completions.create(**options)).model_dump()
    stream = await caller.openai.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]
    _one_envelope([*chunks, last])
    parts = [choice.model_dump() for chunk in chunks for choice in chunk.choices]
    return {"choices": _joined(parts), "usage": last.usage.model_dump()}


async def _responses(caller, shape):
    options = _options(shape, "max_output_tokens", input=shape.question)
    if not shape.streams:
        return {"final": (await caller.openai.responses.create(**options)).model_dump(warnings=False)}
    events = [event async for event in await caller.openai.responses.create(**options, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[0].response.created_at == events[-1].response.created_at
    story = []
    for event in events:
        fields = event.model_dump(exclude={"sequence_number"}, warnings=False)
        if "delta" in fields and "delta" in story[-1] and fields["item_id"] == story[-1]["item_id"]:
            _add(story[-1], {name: fields.get(name) for name in ("delta", "logprobs")})
        else:
            story.append(fields)
    return {"events": story[:-1], "final": story[-1]["response"]}


async def _messages(caller, shape):
    options = _options(shape, messages=_turns(shape))
    async with anthropic.AsyncAnthropic(
        base_url=caller.url, api_key="none", max_retries=0, default_headers=caller.headers
    ) as sdk:
        if not shape.streams:
            return (await sdk.messages.create(**options)).model_dump(warnings=False)
        async with sdk.messages.stream(**options) as stream:
            return (await stream.get_final_message()).model_dump(warnings=False)


async def _typed(caller, shape):
    sampling = {"temperature": 0, "max_tokens": shape.tokens, **shape.body}
    async with aclosing(caller.client.generate(shape.question, model="m", **sampling)) as stream:
        responses = [response async for response in stream]
    parts = [MessageToDict(output) | {"index": output.index} for each in responses for output in each.outputs]
    return {"choices": _joined(parts), "usage": MessageToDict(responses[-1].usage)}


async def _tokens(caller, shape):
    body = {
        "model": "m",
        "token_ids": [1000, 2000],
        "sampling_params": {"max_tokens": shape.tokens, **shape.body},
    }
    *events, done = await caller.events("/inference/v1/generate", **body)
    assert done == "[DONE]"
    return {"choices": _joined([choice for event in events for choice in event["choices"]])}


def _joined(parts):
    choices = {}
    for part in parts:
        _add(choices.setdefault(part.pop("index"), {}), part)
    return [choices[index] for index in sorted(choices)]


def _add(whole, part):
    for name, value in part.items():
        if isinstance(value, dict):
            _add(whole.setdefault(name, {}), value)
        elif value is not None:
            whole[name] = whole[name] + value if name in whole else value
