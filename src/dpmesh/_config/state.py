"""The state folder of `dpctl up`: one file that keeps operators' changes to each model across restarts."""

import fcntl
import json
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

from dpmesh._config.model import ModelConfig
from dpmesh._config.slo import as_flags, fault, from_proto
from dpmesh._errors import StartError, UsageError
from dpmesh._limits import MAX_REPLICAS
from dpmesh.v1.adapters_pb2 import AdapterSet
from dpmesh.v1.operations_pb2 import ModelPlan
from dpmesh.v1.spec_pb2 import SloSpec
from dpmesh.v1.weights_pb2 import WeightsSpec

FORMAT = 1
FILE_NAME = "state.json"
MAX_FILE_BYTES = 512 << 20  # 256 models, each with every adapter that it may have


@dataclass(frozen=True)
class SavedModel:
    """What operators have changed about one model, and the command line that they changed it from."""

    command: str  # from `command_digest`
    plan: ModelPlan  # with only its spec, this supervisor's share and the aliases
    adapters: AdapterSet
    slo: SloSpec = field(default_factory=SloSpec)
    weights: WeightsSpec = field(default_factory=WeightsSpec)  # from `lasting`

    def changes(self) -> str:
        """In words, or nothing if there are none."""
        spec, found = self.plan.spec, []
        if spec.HasField("scaling"):
            low, high = spec.scaling.min_replicas, spec.scaling.max_replicas
            found.append(f"{low} replica(s)" if low == high else f"{low} to {high} replicas")
        if spec.revision.weights:
            found.append(f"the weights {spec.revision.weights}")
        # Only the flags' names, since a value could be a secret.
        flags = [word.partition("=")[0] for word in spec.revision.flags if word.startswith("-")]
        if flags := flags + [f"no {name}" for name in spec.revision.without]:
            found.append(f"the flags {', '.join(flags)}")
        if names := [shlex.quote(adapter.name) for adapter in self.adapters.adapters]:
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            found.append(f"the adapter(s) {', '.join(names[:5])}{more}")
        if stated := from_proto(self.slo.stated):
            found.append(f"the SLO {as_flags(stated)}")
        if self.weights.version:
            found.append(f"version {self.weights.version} of the weights, from {self.weights.source}")
        return "; ".join(found)


def lasting(spec: WeightsSpec) -> WeightsSpec:
    """The part that should outlast a restart: no pause, and no weights that only the engines had."""
    kept = ("model", "serial", *(("version", "source", "identity", "lineage") if spec.source else ()))
    return WeightsSpec(**{name: getattr(spec, name) for name in kept})


def command_digest(model: ModelConfig) -> str:
    """Covers all that a command line says about one model. Ports, logs and credentials do not count."""
    counts = model.replicas, model.min_replicas, model.max_replicas, model.scale_down_after_s, model.gpus
    spec = model.spec
    said: list[object] = [spec.engine, spec.model, spec.name, list(spec.flags), counts]
    if model.slo.stated:  # only then, so that files from before there were SLOs still match
        said.append(model.slo.stated)
    if spec.kv_share_gib or model.role:  # likewise
        said += [spec.kv_share_gib, model.role]
    return sha256(json.dumps(said).encode()).hexdigest()


class StateFolder:
    """A folder that one supervisor holds. `models` is what its file says, by served name."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self.models = _read(self.path)
        self._is_written = False

    def save(self, models: Mapping[str, SavedModel]) -> None:
        """Raises OSError. A crash at any moment leaves the old file or the new one, whole."""
        if self._is_written and models == self.models and self.path.exists():
            return
        body = {name: _to_json(model) for name, model in models.items()}
        text = json.dumps({"format": FORMAT, "checksum": _checksum(body), "models": body}, indent=1)
        self._is_written, draft = False, self.path.with_suffix(".new")
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(draft, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(f"{text}\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)
        with _descriptor(self.path.parent) as folder:
            os.fsync(folder)
        self.models, self._is_written = dict(models), True


@contextmanager
def holding_state(given: str) -> Iterator[StateFolder]:
    """Makes the folder if need be, locks it and reads it."""
    folder = Path(given).expanduser().absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise UsageError(f"cannot use {folder} as the state folder: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartError(f"another `dpctl up` is using {folder}; give each its own --state-dir") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        yield StateFolder(folder)
    finally:
        os.close(descriptor)


@contextmanager
def _descriptor(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _read(path: Path) -> dict[str, SavedModel]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    try:
        found = json.loads(data)
        if type(found["format"]) is int and found["format"] > FORMAT:
            newer = f"{path} has format {found['format']}, and this dpmesh reads only {FORMAT}"
            raise UsageError(f"{newer}; upgrade it, or move the file away to start from the command line")
        if found["format"] != FORMAT or found["checksum"] != _checksum(found["models"]):
            raise ValueError("its checksum does not match")
        return {name: _from_json(name, model) for name, model in found["models"].items()}
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, ParseError) as error:
        why = error if isinstance(error, ValueError) else "it is not a state file"
        advice = "restore it, or move it away to start from the command line"
        raise UsageError(f"{path} is damaged ({why}); {advice}") from None


def _checksum(body: object) -> str:
    return sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _to_json(model: SavedModel) -> dict[str, Any]:
    parts = {"plan": model.plan, "adapters": model.adapters, "slo": model.slo, "weights": model.weights}
    written = {key: MessageToDict(part, preserving_proto_field_name=True) for key, part in parts.items()}
    return {"command": model.command, **written}


def _from_json(name: str, found: dict[str, Any]) -> SavedModel:
    """A later version may add fields within the same format."""
    plan = ParseDict(found["plan"], ModelPlan(), ignore_unknown_fields=True)
    adapters = ParseDict(found["adapters"], AdapterSet(), ignore_unknown_fields=True)
    slo = ParseDict(found.get("slo", {}), SloSpec(), ignore_unknown_fields=True)
    weights = ParseDict(found.get("weights", {}), WeightsSpec(), ignore_unknown_fields=True)
    misnamed = not plan.spec.name == adapters.model == (slo.model or name) == (weights.model or name) == name
    if misnamed or plan.replicas > MAX_REPLICAS or fault(slo.stated):
        raise ValueError(f"its entry for {name[:100]!r} makes no sense")
    return SavedModel(str(found["command"]), plan, adapters, slo, weights)
