"""One call of an `LLM`: sends its prompts, and gives each a result, even if that is only its error."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from dpmesh._bodies import to_json
from dpmesh._errors import MeshError
from dpmesh._requests import new_request_id
from dpmesh.client._batch.bar import progress
from dpmesh.client._batch.dispatch import BatchReply, BatchRequest, Dispatcher
from dpmesh.client._batch.order import ordered, outline
from dpmesh.client._offline import results
from dpmesh.client._offline.requests import EMBEDDINGS, Prompt
from dpmesh.client._offline.results import EmbeddingOutput, EmbeddingRequestOutput, RequestOutput
from dpmesh.client._offline.session import Session

_log = logging.getLogger("dpmesh")
R = TypeVar("R", RequestOutput, EmbeddingRequestOutput)


@dataclass
class PromptRun(Generic[R]):
    """The prompts of one call of an `LLM`, ready to be sent."""

    session: Session
    path: str
    prompts: Sequence[Prompt]
    show_progress: bool
    token_texts: dict[int, str | None]  # the model's, kept from call to call

    async def run(self, deliver: Callable[[int, R], None]) -> None:
        """Raises only if no prompt succeeded, so that an error never costs a result."""
        pending, errors = set(range(len(self.prompts))), dict[int, MeshError]()
        naming = asyncio.Lock()

        with progress("prompts", len(self.prompts), show=self.show_progress) as advance:

            async def on_reply(index: int, reply: BatchReply) -> None:
                result = self._result(self.prompts[index], reply)
                outputs = result.outputs if isinstance(result, RequestOutput) else []
                if positions := [position for output in outputs for position in output.logprobs or ()]:
                    async with naming:
                        await self._name_tokens(positions)
                if reply.error:
                    errors[index] = reply.error
                pending.remove(index)
                deliver(index, cast(R, result))
                advance(sum(len(output.token_ids) for output in outputs))

            try:
                await self.session.while_open(Dispatcher(self.session.client).run(self._requests(), on_reply))
            except MeshError as error:
                for index in sorted(pending):
                    await on_reply(index, BatchReply(new_request_id(), 0, error=error))
        if errors:
            first = min(errors)
            if len(errors) == len(self.prompts):
                raise errors[first]
            _log.warning(
                "dpmesh: %d of %d prompts failed, and have `error` set; the first is at index %d",
                *(len(errors), len(self.prompts), first),
            )

    def _requests(self) -> Iterator[BatchRequest[int]]:
        outlines = (outline(index, prompt.body) for index, prompt in enumerate(self.prompts))
        for index in ordered(outlines, len(self.prompts)):
            yield BatchRequest(index, self.path, to_json(self.prompts[index].body), self.session.served.model)

    def _result(self, prompt: Prompt, reply: BatchReply) -> RequestOutput | EmbeddingRequestOutput:
        if self.path == EMBEDDINGS:
            vector = [] if reply.error else json.loads(reply.body)["data"][0]["embedding"]
            return EmbeddingRequestOutput(reply.request_id, EmbeddingOutput(vector), error=reply.error)
        if reply.error:
            return results.failed(reply.request_id, prompt.body, reply.error)
        return results.generated(reply.request_id, prompt.body, json.loads(reply.body), prompt.top_logprobs)

    async def _name_tokens(self, positions: list[dict[int, results.Logprob]]) -> None:
        """A reply names a token by its id or by its text, never both."""

        async def learn(token_id: int, reply: BatchReply) -> None:
            self.token_texts[token_id] = None if reply.error else json.loads(reply.body)["prompt"]

        def question(token_id: int) -> BatchRequest[int]:
            body: dict[str, Any] = {"model": self.session.served.model, "tokens": [token_id]}
            return BatchRequest(token_id, "/detokenize", to_json(body))

        if unknown := {key for position in positions for key in position if key not in self.token_texts}:
            await Dispatcher(self.session.client).run(map(question, unknown), learn)
        for position in positions:
            for token_id, logprob in position.items():
                logprob.decoded_token = self.token_texts[token_id]
