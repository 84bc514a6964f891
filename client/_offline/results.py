"""Results in the shapes that vLLM gives them."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from dpmesh._errors import MeshError


@dataclass(slots=True)
class Logprob:
    """The log probability of one token at one position, as in vLLM."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


class FlatLogprobs(list[dict[int, Logprob]]):
    """The log probabilities by position, which also has vLLM's columns for `flat_logprobs=True`."""

    def __init__(self, positions: list[list[tuple[int, Logprob]]]) -> None:
        super().__init__(map(dict, positions))
        entries = [entry for position in positions for entry in position]
        self.end_indices = list(accumulate(map(len, positions)))
        self.start_indices = [0, *self.end_indices][:-1]
        self.token_ids = [token_id for token_id, _ in entries]
        self.logprobs = [each.logprob for _, each in entries]
        self.ranks = [each.rank for _, each in entries]
        self.decoded_tokens = [each.decoded_token for _, each in entries]


@dataclass(slots=True)
class CompletionOutput:
    """One of the sequences that were generated for a prompt, as in vLLM."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    reasoning: str | None = None  # what a reasoning parser took out of a chat's text
    lora_request: Any = None
    routed_experts: Any = None
    sampling_mask: Any = None
    spec_decode_metrics: Any = None
    weight_versions: Any = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    """The result of one prompt, as in vLLM. If the prompt failed, `error` says why."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int] | None
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int | None = None
    finished: bool = True
    error: MeshError | None = None
    mesh_request_id: str = ""  # for `dpctl explain`, and in logs and traces
    mesh_weight_versions: tuple[int, ...] = ()  # those that made its tokens; 0 is the weights at the start
    metrics: Any = None
    lora_request: Any = None
    num_cache_creation_tokens: int | None = None
    prompt_token_id_logprobs: Any = None
    encoder_prompt: str | None = None
    encoder_prompt_token_ids: list[int] | None = None
    kv_transfer_params: dict[str, Any] | None = None
    ec_transfer_params: dict[str, Any] | None = None


@dataclass(slots=True)
class BeamSearchSequence:
    """One beam, as in vLLM. Its `tokens` and `text` begin with the prompt."""

    tokens: list[int]
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: Any = None
    orig_prompt: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class BeamSearchOutput:
    """The beams of one prompt, best first, as in vLLM. If the prompt failed, `error` says why."""

    sequences: list[BeamSearchSequence]
    error: MeshError | None = None
    mesh_request_id: str = ""


@dataclass(slots=True)
class PoolingOutput:
    """What a model's pooler gave for one prompt. It is a NumPy array, where vLLM has a tensor."""

    data: Any = None


@dataclass(slots=True)
class EmbeddingOutput:
    """The vector of one prompt, as in vLLM."""

    embedding: list[float] = field(default_factory=list)

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    """The probability of each class for one prompt, as in vLLM."""

    probs: list[float] = field(default_factory=list)

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    """How well a document fits a query, as in vLLM."""

    score: float = float("nan")


@dataclass(slots=True)
class PoolingRequestOutput:
    """The result of `encode` for one prompt, as in vLLM. If the prompt failed, `error` says why."""

    request_id: str
    outputs: Any
    finished: bool = True
    error: MeshError | None = None
    mesh_request_id: str = ""
    prompt_token_ids: list[int] | None = None
    num_cached_tokens: int | None = None
    late_chunking: Any = None


@dataclass(slots=True)
class EmbeddingRequestOutput(PoolingRequestOutput):
    """The result of `embed` for one prompt."""

    outputs: EmbeddingOutput


@dataclass(slots=True)
class ClassificationRequestOutput(PoolingRequestOutput):
    """The result of `classify` for one prompt."""

    outputs: ClassificationOutput


@dataclass(slots=True)
class ScoringRequestOutput(PoolingRequestOutput):
    """The result of `score` for one pair."""

    outputs: ScoringOutput
