"""Writes vLLM's outputs as JSON, field for field, and describes its model."""

import base64
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
from vllm.logprobs import FlatLogprobs

from dpmesh.replica._engines.vllm.offline.bodies import Json

_CALLERS_OWN = ("request_id", "lora_request")  # the client has the true ones
_LOGPROBS = ("logprobs", "prompt_logprobs")
_OF_A_PROMPT = ("type", "prompt", "prompt_token_ids", "cache_salt")
_FOR_ANYONE = ("max_model_len", "max_logprobs", "logprobs_mode", "runner_type", "architectures")
_FOR_THE_OWNER = ("dtype", "quantization", "tokenizer_mode", "is_multimodal_model", "is_encoder_decoder")


def generated(output: Any) -> Json:
    """`choices` and `usage` are as OpenAI has them, so that the mesh can merge and count them."""
    reply = fields_of(output, but="outputs")
    prompt, made = len(output.prompt_token_ids or ()), sum(len(each.token_ids) for each in output.outputs)
    usage = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
    return reply | {"choices": list(map(fields_of, output.outputs)), "usage": usage}


def searched(output: Any) -> Json:
    def sequence(beam: Any) -> Json:
        simple = {name: value for name, value in beam.orig_prompt.items() if name in _OF_A_PROMPT}
        return fields_of(beam, but="orig_prompt") | {"orig_prompt": simple}

    return {"sequences": list(map(sequence, output.sequences))}


def pooled(output: Any) -> Json:
    if output.error:
        raise ValueError(output.error.message)
    return fields_of(output, but="outputs") | {"outputs": fields_of(output.outputs)}


def fields_of(output: Any, but: str = "") -> Json:
    """All that are not None, so that a later vLLM's new ones are never lost unnoticed."""
    is_dataclass = dataclasses.is_dataclass(output)
    names = [field.name for field in dataclasses.fields(output)] if is_dataclass else vars(output)
    return {
        name: _positions(value) if name in _LOGPROBS else _data(value)
        for name in names
        if name != but and name not in _CALLERS_OWN and (value := getattr(output, name)) is not None
    }


def _positions(logprobs: Any) -> list[Any]:
    """For each position, its [token id, logprob, rank, text] entries."""
    if isinstance(logprobs, FlatLogprobs):  # which can hold the sampled token twice
        columns = logprobs.token_ids, logprobs.logprobs, logprobs.ranks, logprobs.decoded_tokens
        entries = list(zip(*columns, strict=True))
        return [
            entries[start:end]
            for start, end in zip(logprobs.start_indices, logprobs.end_indices, strict=True)
        ]
    return [
        position and [(key, each.logprob, each.rank, each.decoded_token) for key, each in position.items()]
        for position in logprobs
    ]


def _data(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if hasattr(value, "detach"):  # a tensor, one of whose types NumPy lacks
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)
    if isinstance(value, numpy.ndarray):
        return {"$array": [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]}
    if dataclasses.is_dataclass(value):
        return {
            "$record": {each.name: _data(getattr(value, each.name)) for each in dataclasses.fields(value)}
        }
    if isinstance(value, Mapping):
        return {key: _data(item) for key, item in value.items()}
    if isinstance(value, Sequence):  # most are long lists of token ids, which need no walk
        return list(value if value and type(value[0]) in (int, float) else map(_data, value))
    return value.item() if isinstance(value, numpy.generic) else str(value)


def described(config: Any, *, is_private: bool) -> Json:
    """The plain facts of vLLM's ModelConfig. Its paths and its Hugging Face token are never among them."""
    names = (*_FOR_ANYONE, *(_FOR_THE_OWNER if is_private else ()))
    hf_config = config.hf_config.to_dict() if is_private else {"model_type": config.hf_config.model_type}
    facts = {name: getattr(config, name) for name in names} | {"hf_config": hf_config}
    described: Json = _data(facts | {"vocab_size": config.get_vocab_size()})
    return described
