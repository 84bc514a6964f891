"""Makes the calls of calls.py on one library's LLM, and writes all that they return to results.json.

Usage: record.py vllm|dpmesh MODEL [ENGINE ARGUMENTS AS JSON]
"""

import dataclasses
import inspect
import json
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import vllm
from calls import FIELDS, GREEDY, MODELS
from vllm.sampling_params import BeamSearchParams

import dpmesh

VLLMS = SimpleNamespace(
    SamplingParams=vllm.SamplingParams, PoolingParams=vllm.PoolingParams, BeamSearchParams=BeamSearchParams
)
COLUMNS = ("start_indices", "end_indices", "token_ids", "logprobs", "ranks", "decoded_tokens")


def public(names):
    return [name for name in names if not name.startswith("_")]


def data(value):
    """Every public field, whatever the class."""
    if isinstance(value, str | int | float | None):
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):  # in order, which matters for logprobs
        return [[key, data(item)] for key, item in value.items() if key != "arrival_time"]
    if hasattr(value, "decoded_tokens"):
        return {"positions": data(list(value))} | {name: list(getattr(value, name)) for name in COLUMNS}
    if isinstance(value, Sequence):
        return list(map(data, value))
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        names = getattr(value, "__struct_fields__", None) or vars(value)
    return {name: data(getattr(value, name)) for name in public(names)}


class Watched:
    """An LLM that notes which of its methods are used."""

    def __init__(self, llm):
        self.llm, self.used = llm, set()

    def __getattr__(self, name):
        self.used.add(name)
        return getattr(self.llm, name)


def field_calls(classes):
    """Each field set, and just before that unset, in vLLM's class and also in `classes`' own."""

    def call(kind, field, given, llm):
        return llm.generate(field.prompt, kind(**GREEDY | field.others | given), use_tqdm=False)

    known = public(vllm.SamplingParams.__struct_fields__)
    calls = {"fill the cache": partial(call, vllm.SamplingParams, FIELDS["skip_reading_prefix_cache"], {})}
    for name, field in ((name, field) for name, field in FIELDS.items() if name in known):
        calls[f"without {name}"] = partial(call, vllm.SamplingParams, field, {})
        calls[f"with {name}"] = partial(call, vllm.SamplingParams, field, {name: field.value})
        if name in dpmesh.SamplingParams.__slots__:
            calls[f"with our {name}"] = partial(call, classes.SamplingParams, field, {name: field.value})
    return calls


def outcome(call, llm):
    try:
        return {"returned": data(call(llm))}
    except Exception as error:
        return {"raised": type(error).__name__, "message": str(error)}


def surface(kind):
    """The parameters of each of vLLM's public methods, or why `kind` has no such method."""

    def parameters(name):
        method = getattr(kind, name, None) or getattr(kind.__new__(kind), name)
        return [
            str(each.replace(annotation=each.empty)) for each in inspect.signature(method).parameters.values()
        ]

    methods = [name for name in public(dir(vllm.LLM)) if callable(getattr(vllm.LLM, name))]
    return {name: outcome(parameters, name) for name in methods}


def main(library, model_key, extra="{}"):
    module, classes = (vllm, VLLMS) if library == "vllm" else (dpmesh, dpmesh)
    model = MODELS[model_key]
    small = {"gpu_memory_utilization": 0.3, "kv_cache_memory_bytes": 1 << 29, "dtype": "float32"}
    own = {"replicas": 1} if module is dpmesh else {"disable_log_stats": False}  # which gives `metrics`
    arguments = small | own | model.arguments | json.loads(extra)
    llm = Watched(module.LLM(model.name, enforce_eager=True, **arguments))
    calls = (field_calls(classes) if model_key == "generating" else {}) | model.calls(classes)
    results = {
        "calls": {name: outcome(call, llm) for name, call in calls.items()},
        "used": sorted(llm.used),
        "methods": surface(module.LLM),
        "fields": public(vllm.SamplingParams.__struct_fields__),
    }
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
