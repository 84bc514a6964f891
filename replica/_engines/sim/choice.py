"""Makes up one sequence's tokens for the sim engine, and decides where it ends."""

from dataclasses import dataclass

from dpmesh._errors import invalid
from dpmesh.replica._engines.sim import text
from dpmesh.v1 import inference_pb2 as pb

_MAX_LOGPROBS = 20


@dataclass(eq=False, slots=True)
class SimChoice:
    """One of a request's outputs. Their indexes count through each prompt's `n` in turn."""

    index: int
    params: pb.SamplingParams
    tokens: list[int]  # the prompt and the output
    sampler: text.Sampler
    stops: text.StopFilter
    max_tokens: int
    adapter: int = 0
    generated: int = 0
    has_ended: bool = False

    def next(self, known_id: int | None = None) -> pb.Output:
        params, token = self.params, self.sampler.next(known_id)
        self.generated += 1
        self.tokens.append(token.id)
        output = pb.Output(index=self.index, token_ids=[token.id])
        if params.HasField("logprobs"):
            output.logprobs.append(token.logprobs(params.logprobs))
        if token.id in params.stop_token_ids and self.generated > params.min_tokens:
            output.finish_reason, output.stop_token_id = pb.FINISH_REASON_STOP, token.id
        elif self.generated >= self.max_tokens:
            natural = self.generated == text.NATURAL_END_TOKENS and not params.max_tokens
            output.finish_reason = pb.FINISH_REASON_STOP if natural else pb.FINISH_REASON_LENGTH
        output.text, stop = self.stops.feed(token.text, last=bool(output.finish_reason))
        if stop:
            output.finish_reason, output.stop_string = pb.FINISH_REASON_STOP, stop
        self.has_ended = bool(output.finish_reason)
        return output


def output_limit(prompt_tokens: int, params: pb.SamplingParams, limit: int) -> int:
    """How many tokens to generate in a context of `limit`. It raises for a request that vLLM would refuse."""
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
