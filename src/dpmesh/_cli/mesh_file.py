"""Reads the file of `dpctl up -f`. Every complaint names its line."""

import json
import re
from argparse import Action, ArgumentTypeError
from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from dpmesh._config.flags import SHIM_FLAGS
from dpmesh._config.model import ModelConfig
from dpmesh._config.setting import flag_name, settings_of
from dpmesh._config.slo import SloSettings
from dpmesh._config.yaml_file import MAX_DEPTH, loading_yaml
from dpmesh._errors import UsageError
from dpmesh.client._offline.engine_args import to_flags

MAX_MODELS = 256
_MAX_VALUES = 100_000  # with aliases written out
_MODEL_KEYS = ("model", "name", "engine", *settings_of(ModelConfig))
_LISTS = ("gpus", "join")  # whose flags take values with commas between
# Among a model's `args`, the supervisor warns of these or refuses them.
_WARNED_OF = {flag.replace("-", "_") for flag in SHIM_FLAGS} - {"host", "port", "grpc_port", "api_key"}
_NOT_IN_FILE = ("help", "file")
_MERGE = "tag:yaml.org,2002:merge"
Entries = dict[str, tuple[Node, Node]]  # the key's node and the value's


def read(path: Path, actions: Iterable[Action], default_engine: str) -> dict[str, Any]:
    """The file's settings and its "models". Its keys are `dpctl up`'s flags, whose `actions` check them."""
    with loading_yaml(path) as loader:
        return _MeshFileReader(path, loader, actions).mesh(default_engine)


class _MeshFileReader:
    """A walk over one mesh file's YAML nodes, which know their lines."""

    def __init__(self, path: Path, loader: yaml.SafeLoader, actions: Iterable[Action]) -> None:
        self._path = path
        self._loader = loader
        self._actions = {action.dest: action for action in actions if action.dest not in _NOT_IN_FILE}

    def mesh(self, default_engine: str) -> dict[str, Any]:
        root = self._loader.get_single_node()
        if root is None:
            raise UsageError(f"{self._path} is empty; it needs a list of models under 'models:'")
        self._check_tree(root)
        entries = self._entries(root, [*(key for key in self._actions if key not in _MODEL_KEYS), "models"])
        key, listed = entries.pop("models", (root, root))
        if not isinstance(listed, SequenceNode) or not 0 < len(listed.value) <= MAX_MODELS:
            raise self._error(key, f"'models' must list 1 to {MAX_MODELS} entries, each starting '- model:'")
        models = [self._model(node, default_engine) for node in listed.value]
        if len(models) > 1:  # or the first would take every GPU
            models = list(map(_with_a_count, models))
        return {name: self._value(name, node) for name, (_, node) in entries.items()} | {"models": models}

    def _model(self, node: Node, default_engine: str) -> ModelConfig:
        entries = self._entries(node, [*_MODEL_KEYS, *settings_of(SloSettings), "args"])
        arguments = self._entries(entries.pop("args")[1]) if "args" in entries else {}
        values = {name: self._value(name, value) for name, (_, value) in entries.items()}
        if "model" not in values:
            raise self._error(node, "this entry has no 'model'")
        flags = []
        for name, (key, value) in arguments.items():
            if name in self._actions and name not in _WARNED_OF:
                raise self._error(key, f"{key.value!r} is not an engine argument; move it out of 'args'")
            try:
                flags += to_flags({name: self._loader.construct_object(value, deep=True)})
            except (TypeError, ValueError) as error:
                raise self._error(key, f"{error}; try putting it in quotes") from None
        keys = {flag_name(name): key for name, (key, _) in (entries | arguments).items()}
        values = {"engine": default_engine, **values, "engine_flags": flags}
        return ModelConfig.read(values, locate=partial(self._locate, node, keys))

    def _locate(self, model: Node, keys: Mapping[str, Node], message: str) -> str:
        """Blames the first key whose flag the message names, or else the whole entry."""
        named = (keys.get(f"--{name}") for name in re.findall(r"--(?:no-)?([\w.-]*\w)", message))
        return str(self._error(next(filter(None, named), model), message))

    def _entries(self, node: Node, known: list[str] | None = None) -> Entries:
        """A mapping's entries that have a value. Keys may be written with dashes or underscores."""
        if not isinstance(node, MappingNode):
            raise self._error(
                node, "expected 'key: value' lines here" + (f", from {_list(known)}" if known else "")
            )
        self._loader.flatten_mapping(node)
        entries = {}
        for key, value in node.value:
            name = _name(key)
            if known and name not in known:
                raise self._error(key, f"unknown key {key.value!r}; {self._advice(name, known)}")
            entries[name] = key, value
        return {name: pair for name, pair in entries.items() if not pair[1].tag.endswith(":null")}

    def _advice(self, name: str, known: list[str]) -> str:
        if name in self._actions:
            return "it belongs " + ("in an entry of 'models'" if name in _MODEL_KEYS else "at the top level")
        if close := get_close_matches(name, known, cutoff=0.7):
            swapped = [key for key in close if sorted(key) == sorted(name)]
            return f"did you mean {(swapped or close)[0]!r}?"
        return f"the keys here are {_list(known)}" + (
            "; vLLM's arguments go under 'args'" * ("args" in known)
        )

    def _value(self, name: str, node: Node) -> Any:
        """Reads the text as typed, since YAML would make a name such as 1.10 or no into something else."""
        action = self._actions[name]
        if action.metavar == "JSON" and isinstance(node, SequenceNode):
            listed = [item.value if isinstance(item, ScalarNode) else None for item in node.value]
            node = ScalarNode(node.tag, json.dumps(listed), node.start_mark)
        repeats = type(action).__name__ == "_AppendAction"
        items = node.value if isinstance(node, SequenceNode) and (repeats or name in _LISTS) else [node]
        if not all(isinstance(item, ScalarNode) for item in items):
            raise self._error(node, f"{name!r} takes a single value")
        texts = [item.value for item in items]
        if action.nargs == 0:
            if texts[0].lower() not in self._loader.bool_values:
                raise self._error(node, f"{name!r} must be true or false")
            return self._loader.bool_values[texts[0].lower()]
        if action.choices and texts[0].lower() not in action.choices:
            raise self._error(node, f"{name!r} must be one of {_list(action.choices)}")
        convert = action.type if callable(action.type) else str.lower if action.choices else str
        try:
            return list(map(convert, texts)) if repeats else convert(",".join(texts))
        except ArgumentTypeError as error:
            raise self._error(node, f"{name!r}: {error}") from None
        except ValueError:
            kind = "a number" if action.metavar == "SECONDS" else "a whole number"
            raise self._error(node, f"{name!r} must be {kind}, not {texts[0]!r}") from None

    def _check_tree(self, root: Node) -> None:
        """Refuses a key given twice, which YAML would let win, and aliases that expand without end."""
        level, count = [root], 0
        for _ in range(MAX_DEPTH):
            parents, level = level, []
            for node in parents:
                if isinstance(node, MappingNode):
                    self._check_keys([key for key, _ in node.value if key.tag != _MERGE])
                    level += [value for _, value in node.value]
                elif isinstance(node, SequenceNode):
                    level += node.value
                if count + len(level) > _MAX_VALUES:
                    raise self._error(node, f"the file is over the limit of {_MAX_VALUES:,} values")
            count += len(level)
        if level:
            raise self._error(level[0], f"this is nested over {MAX_DEPTH} levels deep")

    def _check_keys(self, keys: list[Node]) -> None:
        seen: dict[str, Node] = {}
        for key in keys:
            if not isinstance(key, ScalarNode):
                raise self._error(key, "a key must be a plain name")
            if (first := seen.setdefault(_name(key), key)) is not key:
                raise self._error(key, f"{key.value!r} is already set on line {first.start_mark.line + 1}")

    def _error(self, node: Node, message: str) -> UsageError:
        return UsageError(f"{self._path}, line {node.start_mark.line + 1}: {message}")


def _with_a_count(model: ModelConfig) -> ModelConfig:
    if model.gpus or model.replicas or model.max_replicas:
        return model
    return replace(model, replicas=max(1, model.min_replicas or 0))


def _name(key: Node) -> str:
    return str(key.value).lower().lstrip("-").replace("-", "_")


def _list(names: Iterable[str]) -> str:
    return ", ".join(names)
