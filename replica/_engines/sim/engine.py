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

from dpmesh._errors import MeshError
from dpmesh.replica._engines.engine import HttpReply, LoadedAdapter, WeightsError, Work
from dpmesh.replica._engines.fingerprint import adapter_version, fingerprint, identity
from dpmesh.replica._engines.holdings import Extent
from dpmesh.replica._engines.sim import openai, text
from dpmesh.replica._engines.sim.batcher import Batcher, Sequence
from dpmesh.replica._engines.sim.choice import SimChoice, output_limit
from dpmesh.replica._engines.sim.hardware import BLOCK_TOKENS
from dpmesh.replica._engines.sim.parts import SimAdapter, SimSettings
from dpmesh.v1 import inference_pb2 as pb
from dpmesh.v1.error_pb2 import MODEL_NOT_FOUND, REPLICA_LOST
from dpmesh.v1.fleet_pb2 import Load
from dpmesh.v1.replica_pb2 import HttpRequest

_DELTAS_PER_TURN = 64  # of the event loop, in a replay


@dataclass(eq=False)
class _Generation:
    """One request's unread output."""

    work: Work
    n: int
    unbegun: set[int]  # the prompts that have yet to give a token here
    outputs: deque[pb.Output] = field(default_factory=deque)
    ready: asyncio.Event = field(default_factory=asyncio.Event)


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
        self._frozen = self._paused = False
        self._stepping = asyncio.Lock()
        self.can_sleep = self.follows_cache = True
        self._has_work = asyncio.Event()
        self._dead = asyncio.Event()

    @property
    def models(self) -> list[str]:
        return [self._settings.model, *self._settings.aliases, *self.adapters]

    def load(self) -> Load:
        return self._batcher.load()

    def take_holdings(self) -> dict[int, Extent]:
        return self._batcher.holdings.take_changes()

    async def load_adapter(self, name: str, source: str) -> LoadedAdapter:
        """A folder must look like an adapter. Any other name is taken on trust, as a model's is."""
        version = adapter_version(name, Path(source)) if os.path.isabs(source) else fingerprint(name, source)
        return SimAdapter(self.adapters, name, version)

    async def explain_silence(self) -> str:
        return ""

    async def wait_dead(self) -> str:
        await self._dead.wait()
        return "a prompt matched --sim-crash-on"

    async def http(self, request: HttpRequest, work: Work, reply: HttpReply) -> None:
        if request.path == "/reset_prefix_cache":
            await self.take_version(0)
            reply.start(200, "application/json")
            return reply.write(b'{"success":true}', last=True)
        await openai.answer(self._generate, self.models[0], request, work, reply)

    async def find_weights(self, source: str) -> tuple[str, int]:
        """A folder must exist. Any other name is taken on trust, as a model's is."""
        if os.path.isabs(source) and not os.path.isdir(source):  # noqa: ASYNC240
            raise WeightsError(f"there is no folder {source}")
        return source, fingerprint(identity(source, None), self._settings.quantization)

    async def abort_all(self) -> None:
        for seq, (stream, choice) in list(self._choices.items()):
            del self._choices[seq]
            self._batcher.remove(seq)
            stream.outputs.append(pb.Output(index=choice.index, finish_reason=pb.FINISH_REASON_ABORT))
            stream.ready.set()

    async def pause(self) -> None:
        self._paused = True
        async with self._stepping:
            pass

    async def load_weights(self, place: str | None) -> None:
        if place and self._settings.crash_on and self._settings.crash_on in place:
            raise RuntimeError("the weights' name matches --sim-crash-on")
        self.weights = (await self.find_weights(place))[1] if place else self.weights

    async def take_version(self, version: int) -> None:
        async with self._stepping:
            self._batcher.clear_cache()
        for _, choice in self._choices.values():
            choice.sampler.use(choice.tokens, self.weights ^ choice.adapter)

    async def sleep(self, level: int) -> None:
        self._batcher.clear_cache()

    async def wake_weights(self) -> None:
        """It holds nothing."""

    async def resume(self) -> None:
        self._paused = False
        self._has_work.set()

    def can_check(self, request: HttpRequest) -> bool:
        return True

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while await self._has_work.wait():
            due = loop.time()
            while self._choices and not (self._frozen or self._paused or self._dead.is_set()):
                async with self._stepping:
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
        self, requests: list[pb.GenerateRequest], work: Work, cache_salt: str = ""
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        """The requests differ only in their prompts. Indexes count through each one's `n` in turn."""
        if not work.check_only:
            self._drill("\n".join(map(text.prompt_text, requests)))
        request, prompts = requests[0], list(map(text.prompt_ids, requests))
        params, journal, n = request.sampling, work.journal, request.sampling.n or 1
        limits = [output_limit(len(prompt), params, self.capacity.max_model_len) for prompt in prompts]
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
                adapter,
            )
            for number, (prompt, limit) in enumerate(zip(prompts, limits, strict=True))
            for index in range(n)
        ]
        usage = pb.Usage(prompt_tokens=sum(map(len, prompts)), cached_tokens=journal.earlier.cached_tokens)
        unfinished = len(choices)
        salt = weights ^ fingerprint(cache_salt) if cache_salt else weights
        async with aclosing(self._outputs(choices, salt, work, usage)) as outputs:
            async for output in outputs:
                response = pb.GenerateResponse(outputs=[output])
                if not (unfinished := unfinished - bool(output.finish_reason)):
                    break
                yield response
        usage.completion_tokens = sum(each.generated for each in choices)
        response.usage.CopyFrom(usage)
        yield response

    async def _outputs(
        self, choices: list[SimChoice], salt: int, work: Work, usage: pb.Usage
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
                yield choices[delta.choice].next(token_id)
            if delta.position % _DELTAS_PER_TURN == _DELTAS_PER_TURN - 1:
                await asyncio.sleep(0)
        blocks = cache(partial(text.blocks, size=BLOCK_TOKENS, salt=salt))
        running = {
            Sequence(len(each.tokens), each.max_tokens - each.generated, blocks(tuple(each.tokens))): each
            for each in choices
            if not each.has_ended
        }
        stream = _Generation(work, n, {each.index // n for each in running.values()})
        loop = asyncio.get_running_loop()
        for seq, choice in running.items():
            self._choices[seq] = stream, choice
            if not choice.index:  # the lease describes only the first prompt
                seq.holding_id = work.holding_id
            if choice.index < n and (fetch_s := self._batcher.fetch(seq, work.fetch, loop.time())):
                loop.call_later(fetch_s, self._arrive, seq)
            else:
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

    def _arrive(self, seq: Sequence) -> None:
        if seq in self._batcher.fetching:
            self._batcher.add(seq)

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

    def _random_stream(self, params: pb.SamplingParams, index: int) -> random.Random | None:
        if params.HasField("temperature") and params.temperature == 0:
            return None
        is_seeded = params.HasField("seed") and params.seed != -1
        return random.Random(params.seed + index) if is_seeded else self._rng

    def _emit(self, seq: Sequence) -> None:
        stream, choice = self._choices[seq]
        stream.work.output_tokens += 1
        stream.outputs.append(choice.next())
        stream.ready.set()  # first, so that the token is journalled by the time that a hand-over looks
        if stream.unbegun and (prompt := choice.index // stream.n) in stream.unbegun:
            stream.unbegun.remove(prompt)
            stream.work.fetched = seq.fetched
            stream.work.on_first_token(seq.prompt_tokens, seq.cached_tokens or 0)
        if choice.has_ended:
            del self._choices[seq]
            self._batcher.remove(seq)
