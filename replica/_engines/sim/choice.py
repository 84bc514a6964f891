"""Makes up one sequence's tokens for the sim engine, and decides where it ends."""

from dataclasses import dataclass

from dpmesh.replica._engines.sim import text
from dpmesh.v1 import inference_pb2 as pb


@dataclass(eq=False, slots=True)
class SimChoice:
    """One of a request's outputs. Their indexes count through each prompt's `n` in turn."""

    index: int
    params: pb.SamplingParams
    tokens: list[int]  # the prompt, and then what an earlier replica generated
    sampler: text.Sampler
    stops: text.StopFilter
    max_tokens: int
    generated: int = 0
    has_ended: bool = False

    def next(self, known_id: int | None = None) -> pb.Output:
        params, token = self.params, self.sampler.next(known_id)
        self.generated += 1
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
