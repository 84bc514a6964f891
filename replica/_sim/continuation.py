"""Journals the sim's streams, and continues one that another replica began."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing

from dpmesh.replica._engine import Work
from dpmesh.replica._sim import text
from dpmesh.v1 import inference_pb2 as pb

Responses = AsyncGenerator[pb.GenerateResponse, None]
_TEXTS = dict(text.VOCABULARY)


async def journalled(
    generate: Callable[[pb.GenerateRequest, Work], Responses],
    tokenize: Callable[[pb.GenerateRequest], Sequence[int]],
    request: pb.GenerateRequest,
    work: Work,
) -> Responses:
    """One response for each token, so that a replay gives the same events."""
    journal, params = work.journal, request.sampling
    if not journal.begin(faithful=not (params.presence_penalty or params.frequency_penalty)):
        async with aclosing(generate(request, work)) as responses:
            async for response in responses:
                yield response
        return
    stops, done = text.StopFilter(list(params.stop)), len(journal.earlier.token_ids)
    for (token_id,) in journal.replay():
        piece = stops.feed(_TEXTS[token_id], last=False)[0]
        yield pb.GenerateResponse(outputs=[pb.Output(text=piece, token_ids=[token_id])])
    rest = pb.GenerateRequest()
    rest.CopyFrom(request)
    if done:
        rest.token_ids.ids[:] = [*tokenize(request), *journal.earlier.token_ids]
        rest.sampling.max_tokens = (params.max_tokens or text.NATURAL_END_TOKENS) - done
        rest.sampling.min_tokens = max(0, params.min_tokens - done)
    if all(params.stop):
        del rest.sampling.stop[:]
    prompt_tokens = len(tokenize(request)) if params.stop or done else 0
    async with aclosing(generate(rest, work)) as responses:
        async for response in responses:
            for output in response.outputs:
                done += 1
                if output.finish_reason and not params.max_tokens and done == text.NATURAL_END_TOKENS:
                    output.finish_reason = pb.FINISH_REASON_STOP
                output.text, stop = stops.feed(output.text, last=bool(output.finish_reason))
                if stop:
                    output.finish_reason, output.stop_string = pb.FINISH_REASON_STOP, stop
                journal.record(output.token_ids, finished=bool(output.finish_reason))
                single = pb.GenerateResponse(outputs=[output])
                if output.finish_reason:
                    single.usage.CopyFrom(response.usage)
                    single.usage.prompt_tokens = prompt_tokens or response.usage.prompt_tokens
                    single.usage.completion_tokens = done
                yield single
                if output.finish_reason:
                    return
