"""Runs the batcher in real time, and turns its steps into responses."""

import asyncio
import os
import random
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from pathlib import Path

from dpmesh._errors import MeshError, invalid
from dpmesh.replica._engines.engine import HttpReply, LoadedAdapter, Work
from dpmesh.replica._engines.fingerprint import adapter_version, fingerprint
from dpmesh.replica._engines.sim import openai, text
from dpmesh.replica._engines.sim.batcher import BLOCK_TOKENS, Batcher, Hardware, Sequence
from dpmesh.v1 import inference_pb2 as pb
from dpmesh.v1.error_pb2 import MODEL_NOT_FOUND, REPLICA_LOST
from dpmesh.v1.fleet_pb2 import Load
from dpmesh.v1.replica_pb2 import HttpRequest

_MAX_LOGPROBS = 20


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

    params: pb.SamplingParams
    work: Work
    unfinished: int
    outputs: deque[pb.Output] = field(default_factory=deque)
    ready: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(eq=False, slots=True)
class _Choice:
    """One of a request's `n` outputs, while it is being generated."""

    stream: _Generation
    index: int
    sampler: text.Sampler
    stops: text.StopFilter
    max_tokens: int
    generated: int  # with those that an earlier replica generated
    has_begun: bool = False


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
        self._choices: dict[Sequence, _Choice] = {}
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
        stream = _Generation(params, work, unfinished=n * len(prompts))
        stateful = stream.unfinished > 1 or params.presence_penalty or params.frequency_penalty
        records = journal.begin(faithful=not stateful)
        done = len(journal.earlier.token_ids)
        choices: dict[Sequence, _Choice] = {}
        for prompt, limit in zip(prompts, limits, strict=True):
            known = [*prompt, *journal.earlier.token_ids]
            pieces = text.blocks(known, BLOCK_TOKENS, weights)
            for index in range(n):
                sampler = text.Sampler(known, weights, self._random_stream(params, index))
                seq = Sequence(len(known), max(1, limit - done), pieces)
                choices[seq] = _Choice(
                    stream, len(choices), sampler, text.StopFilter(params.stop[:]), limit, done
                )
        choice = next(iter(choices.values()))
        for (token_id,) in journal.replay():
            piece, _ = choice.stops.feed(text.TEXTS[token_id], last=False)
            yield pb.GenerateResponse(outputs=[pb.Output(text=piece, token_ids=[token_id])])
        self._choices |= choices
        for seq in choices:
            self._batcher.add(seq)
        work.on_submit()
        self._has_work.set()
        try:
            while stream.unfinished or stream.outputs:
                if not stream.outputs:
                    stream.ready.clear()
                    await stream.ready.wait()
                self._check_alive()
                # With a journal, one response for each token, so that a replay gives the same events.
                count = 1 if records else len(stream.outputs)
                response = pb.GenerateResponse(outputs=[stream.outputs.popleft() for _ in range(count)])
                finished = not stream.unfinished and not stream.outputs
                if records:
                    journal.record(response.outputs[0].token_ids, finished=finished)
                if finished:
                    response.usage.prompt_tokens = sum(map(len, prompts))
                    response.usage.completion_tokens = sum(each.generated for each in choices.values())
                    response.usage.cached_tokens = min(
                        len(prompts[-1]) - 1, list(choices)[-n].cached_tokens or 0
                    )
                yield response
        finally:
            for seq in choices:
                if self._choices.pop(seq, None):
                    self._batcher.remove(seq)

    def _drill(self, prompt: str) -> None:
        if self._settings.freeze_on and self._settings.freeze_on in prompt:
            self._frozen = True
        if self._settings.crash_on and self._settings.crash_on in prompt:
            self._dead.set()
            for choice in self._choices.values():
                choice.stream.ready.set()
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
        choice = self._choices[seq]
        stream, params, token = choice.stream, choice.stream.params, choice.sampler.next()
        choice.generated += 1
        stream.work.output_tokens += 1
        if not choice.has_begun and choice.index % (params.n or 1) == 0:
            choice.has_begun = True
            stream.work.on_first_token(seq.prompt_tokens, seq.cached_tokens or 0)
        output = pb.Output(index=choice.index, token_ids=[token.id])
        if params.HasField("logprobs"):
            output.logprobs.append(token.logprobs(params.logprobs))
        if token.id in params.stop_token_ids and choice.generated > params.min_tokens:
            output.finish_reason, output.stop_token_id = pb.FINISH_REASON_STOP, token.id
        elif choice.generated >= choice.max_tokens:
            natural = choice.generated == text.NATURAL_END_TOKENS and not params.max_tokens
            output.finish_reason = pb.FINISH_REASON_STOP if natural else pb.FINISH_REASON_LENGTH
        output.text, stop = choice.stops.feed(token.text, last=bool(output.finish_reason))
        if stop:
            output.finish_reason, output.stop_string = pb.FINISH_REASON_STOP, stop
        if output.finish_reason:
            del self._choices[seq]
            self._batcher.remove(seq)
            stream.unfinished -= 1
        stream.outputs.append(output)
        stream.ready.set()
