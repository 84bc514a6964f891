"""One model of a mesh: its engine, its GPUs and how many replicas it has."""

import json
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from dpmesh._config.engine import EngineSpec
from dpmesh._config.flags import last_flag, without_flags
from dpmesh._config.serve_flags import with_config
from dpmesh._config.setting import number, read_settings, setting
from dpmesh._config.slo import SloSettings
from dpmesh._errors import UsageError
from dpmesh._limits import (
    MAX_KV_SHARE_GIB,
    MAX_REPLICAS,
    MAX_REPLICAS_PER_HOST,
    MAX_WAIT_S,
    SCALE_DOWN_AFTER_S,
)
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.spec_pb2 import Scaling

ROLES = {"prefill": fleet.ROLE_PREFILL, "decode": fleet.ROLE_DECODE}
ROLE_KV_SHARE_GIB = 8.0
_MIN_KV_SHARE_GIB = 0.001


def gibibytes(text: str) -> float:
    """Reads the value of --kv-share."""
    with suppress(ValueError):
        if (gib := float(text)) == 0 or _MIN_KV_SHARE_GIB <= gib <= MAX_KV_SHARE_GIB:
            return gib
    limits = f"from {_MIN_KV_SHARE_GIB} to {MAX_KV_SHARE_GIB}"
    raise ArgumentTypeError(f"must be a number of GiB {limits} with no unit, or 0 for none")


def declared_names(spec: EngineSpec) -> list[str]:
    """The names that its flags give a model, its own first, which requests may wait for while it loads."""
    served, modules = (last_flag(spec.flags, name) for name in ("served-model-name", "lora-modules"))
    names = [name for name in (spec.name, *(served.values if served else ())) if name] or [spec.model]
    for module in modules.values if modules else ():
        with suppress(ValueError, KeyError, RecursionError):  # the engine will say what is wrong with it
            name = json.loads(module)["name"] if module.startswith("{") else module.partition("=")[0]
            names += [name] if name and isinstance(name, str) else []
    return list(dict.fromkeys(names))


@dataclass(frozen=True)
class ModelConfig:
    """A model as the command line, the mesh file or Python gives it."""

    spec: EngineSpec
    replicas: int | None = setting(
        None, "default: as many as the GPUs hold, or 1 without GPUs", number(int, 1, MAX_REPLICAS_PER_HOST)
    )
    gpus: str | None = setting(
        None, "indices or UUIDs, such as 0,1; default: the visible ones that have room", metavar="LIST"
    )
    min_replicas: int | None = setting(
        None,
        "follow the load, down to this many; 0 frees the GPUs when idle (default: 1, given a maximum)",
        number(int, 0, MAX_REPLICAS),
    )
    max_replicas: int | None = setting(
        None,
        "follow the load, up to this many (default: as --replicas, given a minimum)",
        number(int, 1, MAX_REPLICAS),
    )
    scale_down_after_s: float | None = setting(
        None,
        f"how long the load must stay low before replicas are removed (default: {SCALE_DOWN_AFTER_S:g})",
        number(float, 1, MAX_WAIT_S),
    )
    sleep_after_s: float | None = setting(
        None,
        "a replica that has been idle this long sleeps until a request comes; such models may share GPUs",
        number(float, 1, MAX_WAIT_S),
    )
    kv_share_gib: float | None = setting(  # as it was given; `spec` has what counts
        None,
        "host memory in which each replica keeps KV, and from which the others pull it",
        gibibytes,
        metavar="GIB",
    )
    role: str | None = setting(
        None,
        f"prefill hands requests to decode after their first token; implies --kv-share {ROLE_KV_SHARE_GIB:g}",
        choices=tuple(ROLES),
    )
    slo: SloSettings = field(default_factory=SloSettings)
    locate: Callable[[str], str] = str  # adds to an error's message where its cause was written

    @classmethod
    def read(cls, values: Mapping[str, Any], **others: Any) -> Self:
        """From parsed flags, or from one entry of a mesh file."""
        flags = without_flags(with_config(values["engine_flags"]), "model")
        if (gib := values.get("kv_share")) is None:
            gib = ROLE_KV_SHARE_GIB if values.get("role") else 0
        spec = EngineSpec(values["engine"], values["model"], values.get("name"), flags, gib)
        return read_settings(cls, values, spec=spec, slo=read_settings(SloSettings, values), **others)

    @property
    def role_notice(self) -> str:
        """What to tell a user who gave a role and no memory for it, or else nothing."""
        if not self.role or self.kv_share_gib:
            return ""
        if self.spec.kv_share_gib:
            return (
                f"--role takes {ROLE_KV_SHARE_GIB:g} GiB of host memory per replica; --kv-share changes that"
            )
        return "With --kv-share 0, a request that is handed over has its prompt computed twice"

    def clash(self, name: str, other: "ModelConfig") -> str:
        """Why this cannot be served under the name that `other` has."""
        if self.role != other.role:
            return (
                f"{name!r} has two roles, and one `up` runs one; start the other with a second, with --join"
            )
        return f"two models are served as {name!r}; give one of them a name"

    def with_default_slo(self, default: SloSettings) -> Self:
        own = {name: value for name, value in asdict(self.slo).items() if value is not None}
        return replace(self, slo=replace(default, **own))

    @contextmanager
    def located(self) -> Iterator[None]:
        """Makes a usage error in the block say where this model was written."""
        try:
            yield
        except UsageError as error:
            raise UsageError(self.locate(str(error))) from None

    def counts(self, default: int) -> tuple[int, Scaling]:
        """How many replicas to start with, and the bounds. `default` is for when no count was given."""
        low, high, first = self.min_replicas, self.max_replicas, self.replicas
        if low is None and high is None:
            low = high = first = first or default
        low = 1 if low is None else low
        high = high or max(first or default, low)
        if low > high:
            raise UsageError(f"--min-replicas {low} is above --max-replicas {high}")
        if first and not low <= first <= high:
            raise UsageError(f"--replicas {first} is outside the bounds of {low} to {high}")
        after_s = self.scale_down_after_s or SCALE_DOWN_AFTER_S
        return first or max(1, low), Scaling(min_replicas=low, max_replicas=high, scale_down_after_s=after_s)
