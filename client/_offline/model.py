"""What an `LLM` knows of its model: vLLM's facts about it, and the names of its LoRA adapters."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from dpmesh.client._offline.params import SamplingParams, model_defaults


class ModelFacts(SimpleNamespace):
    """The fields of vLLM's ModelConfig that are plain data, as `LLM.model_config` has them."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"model_config has no {name!r} here; it has {', '.join(sorted(vars(self)))}")

    def get_vocab_size(self) -> int:
        return int(self.vocab_size)


@dataclass
class ServedModel:
    """A model as one `LLM` uses it."""

    model: str
    max_model_len: int
    loads_adapters: bool  # from any path; only a private mesh does
    # A replica's reply to OFFLINE_MODEL. It is empty if the replica has only the OpenAI routes.
    description: Mapping[str, Any] = field(default_factory=dict)
    _reloads: Counter[int] = field(default_factory=Counter)  # by the caller's id for an adapter

    def default_params(self) -> SamplingParams:
        return SamplingParams(**self.description["defaults"]) if self.description else model_defaults()

    def config(self, **own: Any) -> ModelFacts:
        """`own` is what the caller knows itself, such as whether it trusts the model's code."""
        facts = {"max_model_len": self.max_model_len, **self.description.get("model_config", {}), **own}
        facts["hf_config"] = SimpleNamespace(**facts.get("hf_config", {"model_type": ""}))
        return ModelFacts(served_model_name=self.model, **facts)

    def names_for(self, loras: Sequence[Any]) -> list[str]:
        """What each prompt of one call gives as its `model`. A replica loads a name that is new to it."""
        reloaded = {lora.lora_int_id for lora in loras if getattr(lora, "load_inplace", False)}
        if reloaded and not self.loads_adapters:
            raise ValueError("load_inplace needs an LLM(...) of your own; here, repeat `dpctl lora add`")
        self._reloads.update(reloaded)
        names = {id(lora): lora for lora in loras}
        names = {key: self._name(lora) if lora else self.model for key, lora in names.items()}
        return [names[id(lora)] for lora in loras]

    def _name(self, lora: Any) -> str:
        if not self.loads_adapters:
            return str(lora.lora_name)
        path, number = str(lora.lora_path), lora.lora_int_id
        reloads = f".{self._reloads[number]}" if self._reloads[number] else ""
        layout = ".3d" if getattr(lora, "is_3d_lora_weight", False) else ""
        return f"adapter:{number}{reloads}{layout}:{os.path.abspath(path) if os.path.exists(path) else path}"
