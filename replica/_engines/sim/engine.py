"""Runs the batcher in real time, and turns its steps into responses."""

import asyncio
import os
import random
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from dpmesh._errors import MeshError, invalid
from dpmesh.replica._engines.engine import HttpReply, LoadedAdapter, Work
from dpmesh.replica._engines.fingerprint import adapter_version, fingerprint
from dpmesh.replica._engines.sim import openai, text
from dpmesh.replica._engines.sim.batcher import BLOCK_TOKENS, Batcher, Hardware, Sequence
from dpmesh.replica._engines.sim.choice import SimChoice
from dpmesh.v1 import inference_pb2 as pb
from dpmesh.v1.error_pb2 import MODEL_NOT_FOUND, REPLICA_LOST
from dpmesh.v1.fleet_pb2 import Load
from dpmesh.v1.replica_pb2 import HttpRequest

_MAX_LOGPROBS = 20
_DELTAS_PER_TURN = 64  # of the event loop, in a replay


@dataclass(frozen=True)
class SimSettings:
    """What the sim engine's flags have set."""

    model: str
    aliases: tuple[str, ...] = ()
    weights: int = 1
    max_loras: int = 1
    hardware: Hardware = field(default_factory=Hardware)
    max_model_len: int = 131_072
    seed: int = 0
    crash_on: str | None = None
    freeze_on: str | None = None


@dataclass(eq=False)
class _Generation:
    """One request's unread output."""

    work: Work
    n: int
    unbegun: set[int]  # the prompts that have yet to give a token here
    outputs: deque[pb.Output] = field(default_factory=deque)
    ready: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Adapter:
    """A LoRA adapter on the sim engine, where it only changes which tokens are made up."""

    offered: dict[str, int]
    name: str
    version: int

    def serve(self) -> None:
        self.offered[self.name] = self.version

    def withdraw(self) -> None:
        del self.offered[self.name]

    async def unload(self) -> None:
        """It holds nothing."""


class SimEngine:
    """The `Engine` behind `--engine sim`. It can also crash or freeze on a marked prompt."""

    def __init__(self, settings: SimSettings, on_step: Callable[[], None]) -> None:
        self.capacity = settings.hardware.capacity(settings.max_model_len)
        self.capacity.max_loras = settings.max_loras
        self.weights = settings.weights
        self.adapters: dict[str, int] = {}
        self._settings = settings
        self._on_step = on_step
        self._batcher = Batcher(settings.hardware)
        self._choices: dict[Sequence, tuple[_Generation, SimChoice]] = {}
        self._rng = random.Random(settings.seed)
        self._frozen = False
        self._has_work = asyncio.Event()
        self._dead = asyncio.Event()

    @property
    def models(self) -> list[str]:
        return [self._settings.model, *self._settings.aliases, *self.adapters]

    def load(self) -> Load:
        return self._batcher.load()

    async def load_adapter(self, name: str, source: str) -> LoadedAdapter:
        """A folder must look like an adapter. Any other name is taken on trust, as a model's is."""
        version = adapter_version(name, Path(source)) if os.path.isabs(source) else fingerprint(name, source)
        return _Adapter(self.adapters, name, version)

    async def explain_silence(self) -> str:
        return ""

    async def wait_dead(self) -> str:
        await self._dead.wait()
        return "a prompt matched --sim-crash-on"

    async def http(self, request: HttpRequest, work: Work, reply: HttpReply) -> None:
        await openai.answer(self._generate, self.models[0], request, work, reply)

    def can_check(self, request: HttpRequest) -> bool:
        return True

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while await self._has_work.wait():
            due = loop.time()
            while self._choices and not self._frozen and not self._dead.is_set():
                # Timers fire late, so each step is timed from when the last one was due.
                due = max(due, loop.time() - 0.002) + self._batcher.plan()
                await asyncio.sleep(due - loop.time())
                _, ended = self._batcher.finish()
                for seq in (*self._batcher.decoding, *ended):
                    self._emit(seq)
                self._on_step()
            self._has_work.clear()

    def generate(self, request: pb.GenerateRequest, work: Work) -> AsyncGenerator[pb.GenerateResponse, None]:
        return self._generate([request], work)

    async def _generate(
        self, requests: list[pb.GenerateRequest], work: Work
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        """The requests differ only in their prompts. Indexes count through each one's `n` in turn."""
        if not work.check_only:
            self._drill("\n".join(map(text.prompt_text, requests)))
        request, prompts = requests[0], list(map(text.prompt_ids, requests))
        params, journal, n = request.sampling, work.journal, request.sampling.n or 1
        limits = [self._check(len(prompt), params) for prompt in prompts]
        if request.model and request.model not in self.models:
            raise MeshError(MODEL_NOT_FOUND, f"model {request.model[:100]!r} does not exist")
        await work.stop_if_check()
        adapter = self.adapters.get(request.model, 0)
        journal.bind_adapter(adapter)
        weights = self.weights ^ adapter
        journal.begin(faithful=True)
        choices = [
            SimChoice(
                number * n + index,
                params,
                list(prompt),
                text.Sampler(prompt, weights, self._random_stream(params, index)),
                text.StopFilter(params.stop[:]),
                limit,
            )
            for number, (prompt, limit) in enumerate(zip(prompts, limits, strict=True))
            for index in range(n)
        ]
        usage = pb.Usage(prompt_tokens=sum(map(len, prompts)), cached_tokens=journal.earlier.cached_tokens)
        unfinished = len(choices)
        async with aclosing(self._outputs(choices, weights, work, usage)) as outputs:
            async for output in outputs:
                response = pb.GenerateResponse(outputs=[output])
                if not (unfinished := unfinished - bool(output.finish_reason)):
                    break
                yield response
        usage.completion_tokens = sum(each.generated for each in choices)
        response.usage.CopyFrom(usage)
        yield response

    async def _outputs(
        self, choices: list[SimChoice], weights: int, work: Work, usage: pb.Usage
    ) -> AsyncGenerator[pb.Output, None]:
        """Replays the journal, and then generates the rest."""
        journal, n = work.journal, choices[0].params.n or 1
        if journal.is_continued:
            work.prompt_tokens, work.cached_tokens = usage.prompt_tokens, usage.cached_tokens
        for delta in journal.replay():
            for token_id in delta.token_ids:
                if (
                    delta.choice >= len(choices)
                    or choices[delta.choice].has_ended
                    or token_id not in text.TEXTS
                ):
                    raise journal.refuse("its journal is of another kind of engine or request")
                choices[delta.choice].tokens.append(token_id)
                yield choices[delta.choice].next(token_id)
            if delta.position % _DELTAS_PER_TURN == _DELTAS_PER_TURN - 1:
                await asyncio.sleep(0)
        blocks = cache(partial(text.blocks, size=BLOCK_TOKENS, weights=weights))
        running = {
            Sequence(len(each.tokens), each.max_tokens - each.generated, blocks(tuple(each.tokens))): each
            for each in choices
            if not each.has_ended
        }
        stream = _Generation(work, n, {each.index // n for each in running.values()})
        for seq, choice in running.items():
            self._choices[seq] = stream, choice
            self._batcher.add(seq)
        work.on_submit()
        self._has_work.set()
        try:
            while True:  # until the reader has had every finish reason
                if not stream.outputs:
                    stream.ready.clear()
                    await stream.ready.wait()
                self._check_alive()
                output = stream.outputs.popleft()
                if usage.cached_tokens < work.cached_tokens:
                    usage.cached_tokens = work.cached_tokens
                    journal.note(cached_tokens=work.cached_tokens)
                journal.record(output.token_ids, 0, output.index)
                yield output
        finally:
            for seq in running:
                if self._choices.pop(seq, None):
                    self._batcher.remove(seq)

    def _drill(self, prompt: str) -> None:
        if self._settings.freeze_on and self._settings.freeze_on in prompt:
            self._frozen = True
        if self._settings.crash_on and self._settings.crash_on in prompt:
            self._dead.set()
            for stream, _ in self._choices.values():
                stream.ready.set()
        self._check_alive()

    def _check_alive(self) -> None:
        if self._dead.is_set():
            raise MeshError(REPLICA_LOST, "the engine died: a prompt matched --sim-crash-on")

    def _check(self, prompt_tokens: int, params: pb.SamplingParams) -> int:
        """Returns how many tokens to generate."""
        limit = self.capacity.max_model_len
        wanted = params.max_tokens if params.HasField("max_tokens") else 1
        rules = {
            "the prompt is empty": prompt_tokens > 0,
            "max_tokens must be at least 1": wanted > 0,
            "temperature must not be negative": params.temperature >= 0,
            "top_p must be in (0, 1]": 0 < params.top_p <= 1 or not params.HasField("top_p"),
            "a stop string is empty": all(params.stop),
            f"logprobs must be at most {_MAX_LOGPROBS}": params.logprobs <= _MAX_LOGPROBS,
            f"this model's maximum context length is {limit} tokens, but the request has {prompt_tokens} "
            f"in the prompt and {wanted} in the output": prompt_tokens < limit and wanted <= limit,
        }
        for problem, holds in rules.items():
            if not holds:
                raise invalid(problem)
        return min(params.max_tokens or text.NATURAL_END_TOKENS, limit - prompt_tokens)

    def _random_stream(self, params: pb.SamplingParams, index: int) -> random.Random | None:
        if params.HasField("temperature") and params.temperature == 0:
            return None
        is_seeded = params.HasField("seed") and params.seed != -1
        return random.Random(params.seed + index) if is_seeded else self._rng

    def _emit(self, seq: Sequence) -> None:
        stream, choice = self._choices[seq]
        stream.work.output_tokens += 1
        if stream.unbegun and (prompt := choice.index // stream.n) in stream.unbegun:
            stream.unbegun.remove(prompt)
            stream.work.on_first_token(seq.prompt_tokens, seq.cached_tokens or 0)
        stream.outputs.append(choice.next())
        stream.ready.set()
        if choice.has_ended:
            del self._choices[seq]
            self._batcher.remove(seq)
