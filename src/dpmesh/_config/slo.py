"""What an operator can state of a model's SLO, and how those statements combine."""
# ruff: noqa: RUF009  (`setting` gives a field)

import math
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Literal, NamedTuple, TypeAlias

from dpmesh._config.setting import setting
from dpmesh.v1.spec_pb2 import StatedSlo

AUTO: Literal["auto"] = "auto"
Value: TypeAlias = float | Literal["auto"]
Stated: TypeAlias = Mapping[str, Value]  # by the names of the fields of `Slo`


class _Field(NamedTuple):
    """One field of an SLO: its flag, the values that it takes, and which of two is the stricter."""

    flag: str
    low: float
    high: float
    kind: str
    example: str
    units: Mapping[str, float]  # the divisor for each suffix
    strictest: Callable[[list[float]], float] = min


_TIMES = {"ms": 1000, "s": 1}
FIELDS = {
    "ttft_s": _Field("--ttft", 0.001, 600, "seconds", "1.5 or 800ms", _TIMES),
    "tpot_s": _Field("--tpot", 0.0001, 10, "seconds", "0.05 or 50ms", _TIMES),
    "share": _Field("--slo-share", 0.01, 0.99999, "a share", "0.9 or 90%", {"%": 100}, max),
    "prefill_factor": _Field("--prefill-factor", 0, 1000, "a number", "3", {}),
}


def in_units(name: str, given: str) -> float:
    """Reads a value of this field, with or without its unit. Anything else is NaN."""
    text, units = given.strip().lower(), FIELDS[name].units
    unit = next((unit for unit in units if text.endswith(unit)), "")
    try:
        return round(float(text.removesuffix(unit)) / units.get(unit, 1), 12)
    except ValueError:
        return math.nan


def _reader(name: str) -> Callable[[str], Value]:
    field = FIELDS[name]

    def read(given: str) -> Value:
        if given.strip().lower() == AUTO:
            return AUTO
        if not field.low <= (value := in_units(name, given)) <= field.high:
            raise ArgumentTypeError(
                f"{given[:40]!r} is not {field.kind} from {field.low:g} to {field.high:g}; "
                f"give a value such as {field.example}, or {AUTO}"
            )
        return value

    return read


@dataclass(frozen=True)
class SloSettings:
    """The SLO's flags and mesh-file keys, in the order of `FIELDS`. None leaves a field to others."""

    ttft_s: Value | None = setting(
        None,
        "the objective for the time to first token. With one, in overload, interactive requests that would "
        "be too late get 429 at arrival; without, only a full queue refuses "
        "(default: auto, 160 engine steps)",
        _reader("ttft_s"),
    )
    tpot_s: Value | None = setting(
        None, "the objective for the time per output token (default: auto, 8 engine steps)", _reader("tpot_s")
    )
    slo_share: Value | None = setting(
        None, "the share of requests that should meet both (default: 0.9)", _reader("share"), metavar="SHARE"
    )
    prefill_factor: Value | None = setting(
        None,
        "TTFT may be longer by this many times the prompt's uncached prefill time (default: 3)",
        _reader("prefill_factor"),
        metavar="X",
    )

    @property
    def stated(self) -> Stated:
        return {name: value for name, value in zip(FIELDS, astuple(self), strict=True) if value is not None}


def to_proto(stated: Stated) -> StatedSlo:
    message = StatedSlo()
    for name, value in stated.items():
        if value == AUTO:
            message.automatic.append(name)
        else:
            setattr(message, name, value)
    return message


def from_proto(message: StatedSlo) -> dict[str, Value]:
    automatic: dict[str, Value] = {name: AUTO for name in FIELDS if name in message.automatic}
    return automatic | {field.name: value for field, value in message.ListFields() if field.name in FIELDS}


def fault(message: StatedSlo) -> str | None:
    """Says what is wrong with a statement that came from a program, if anything is."""
    for name in message.automatic:
        if name not in FIELDS:
            return f"an SLO has no field {name[:40]!r}; it has {', '.join(FIELDS)}"
    for name, value in from_proto(message).items():
        field = FIELDS[name]
        if value != AUTO and not field.low <= value <= field.high:
            return f"{name} must be {field.kind} from {field.low:g} to {field.high:g}, not {value:g}"
    return None


def combined(default: Stated, own: Iterable[Stated], changes: Stated) -> dict[str, float]:
    """The numbers in force. Live changes override the strictest supervisor, which overrides the scheduler."""
    found, own = dict(default), list(own)
    for name, field in FIELDS.items():
        if said := [each[name] for each in own if name in each]:
            numbers = [value for value in said if value != AUTO]
            found[name] = field.strictest(numbers) if numbers else AUTO
    return {name: value for name, value in (found | dict(changes)).items() if value != AUTO}


def as_flags(stated: Stated) -> str:
    return " ".join(f"{FIELDS[name].flag} {value}" for name, value in stated.items())
