"""One call of an `LLM`: sends its prompts, and gives each a result, even if that is only its error."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

from dpmesh._bodies import to_json
from dpmesh._errors import MeshError
from dpmesh._requests import new_request_id
from dpmesh._routes import not_served
from dpmesh.client._batch.bar import progress
from dpmesh.client._batch.dispatch import BatchReply, BatchRequest, Dispatcher
from dpmesh.client._batch.order import ordered, outline
from dpmesh.client._offline import replies, translation
from dpmesh.client._offline.requests import Prompt
from dpmesh.client._offline.session import Session

_log = logging.getLogger("dpmesh")
R = TypeVar("R")
_Key = tuple[int, bool]  # a prompt's index, and whether it went to an OpenAI route


@dataclass
class PromptRun(Generic[R]):
    """The prompts of one call of an `LLM`, ready to be sent."""

    session: Session
    prompts: Sequence[Prompt]
    use_tqdm: Any
    at_once: int | None = None  # the most prompts to run together

    async def run(self, deliver: Callable[[int, R], None]) -> None:
        """Raises only if no prompt succeeded, so that an error never costs a result."""
        pending, errors = set(range(len(self.prompts))), dict[int, MeshError]()

        with self._progress() as advance:

            def finish(index: int, mesh_request_id: str, result: Any) -> None:
                result.mesh_request_id = mesh_request_id
                if result.error:
                    errors[index] = result.error
                pending.remove(index)
                deliver(index, result)
                outputs = result.outputs if self.prompts[index].method == "generate" else ()
                advance(sum(len(output.token_ids) for output in outputs))

            try:
                await self.session.while_open(self._send_all(finish))
            except MeshError as error:
                for index in sorted(pending):
                    finish(index, new_request_id(), replies.failed(self.prompts[index], error))
        if errors:
            first = min(errors)
            if len(errors) == len(self.prompts):
                raise errors[first]
            _log.warning(
                "dpmesh: %d of %d prompts failed, and have `error` set; the first is at index %d",
                *(len(errors), len(self.prompts), first),
            )

    @contextmanager
    def _progress(self) -> Iterator[Callable[[int], object]]:
        if callable(self.use_tqdm):
            with closing(self.use_tqdm(total=len(self.prompts), desc="Processed prompts")) as bar:
                yield lambda tokens: bar.update(1)
        else:
            with progress("prompts", len(self.prompts), show=bool(self.use_tqdm)) as advance:
                yield advance

    async def _send_all(self, finish: Callable[[int, str, Any], None]) -> None:
        outlines = (outline(index, prompt.body) for index, prompt in enumerate(self.prompts))
        order = ordered(outlines, len(self.prompts))
        for _ in range(0, len(self.prompts), self.at_once or len(self.prompts) or 1):
            await self._send(islice(order, self.at_once), finish)

    async def _send(self, indexes: Iterable[int], finish: Callable[[int, str, Any], None]) -> None:
        session, refused = self.session, []

        async def on_reply(key: _Key, reply: BatchReply) -> None:
            index, is_translated = key
            prompt = self.prompts[index]
            if not reply.error:
                fields = json.loads(reply.body)
                if is_translated:
                    await session.token_texts.fill(prompt, fields := translation.restored(prompt, fields))
                result = replies.read(prompt, fields)
                if prompt.method == "generate":
                    result.mesh_weight_versions = reply.weight_versions
                finish(index, reply.request_id, result)
            elif reply.error.message == not_served(prompt.path):
                session.begin_translating()
                refused.append(index)
            else:
                finish(index, reply.request_id, replies.failed(prompt, reply.error))

        await Dispatcher(session.client).run(map(self._request, indexes), on_reply)
        if refused:
            await self._send(refused, finish)

    def _request(self, index: int) -> BatchRequest[_Key]:
        prompt, served = self.prompts[index], self.session.served
        if not self.session.translates:
            return BatchRequest((index, False), prompt.path, to_json(prompt.body), served.model)
        try:
            path, body = translation.translated(prompt, served.max_model_len)
        except ValueError as error:
            return BatchRequest((index, True), prompt.path, b"", problem=str(error))
        return BatchRequest((index, True), path, to_json(body), served.model)
