"""How a setting is declared: once, as a dataclass field with its default, its limits and its help.

Its flag, its key in a mesh file and its hand-over to a child process all follow from that field. The flag is
the field's name without its unit, so `drain_timeout_s` is --drain-timeout.
"""

import math
import re
from argparse import Action, ArgumentTypeError, _ActionsContainer
from collections.abc import Callable, Mapping
from dataclasses import Field, field, fields
from typing import Any, TypeVar

N = TypeVar("N", int, float)
T = TypeVar("T")


def setting(default: object, help: str, type: Callable[[str], object] | None = None, **more: object) -> Any:
    """Declares the field. `type` and `more` are as for argparse, and the help will show the default."""
    if default is not None and default is not False and "default" not in help:
        help += " (default: %(default)s)"
    return field(default=default, metadata={"help": help, **({"type": type} if type else {}), **more})


def settings_of(kind: type[Any]) -> dict[str, Field[Any]]:
    """The settings among a dataclass's fields, by their keys in a mesh file."""
    return {re.sub("_(s|gib)$", "", each.name): each for each in fields(kind) if each.metadata}


def add_settings(parser: _ActionsContainer, kind: type[Any], *keys: str) -> list[Action]:
    """Declares a flag for each of these settings, or else for all."""
    declared = settings_of(kind)
    return [add_setting(parser, flag_name(key), declared[key]) for key in keys or declared]


def add_setting(parser: _ActionsContainer, flag: str, declared: Field[Any]) -> Action:
    argument = dict(declared.metadata)
    if "type" in argument:
        argument.setdefault("metavar", "SECONDS" if declared.name.endswith("_s") else "N")
    return parser.add_argument(flag, default=declared.default, **argument)


def read_settings(kind: type[T], values: Mapping[str, Any], **others: Any) -> T:
    """Builds the dataclass from parsed flags or from a mesh file's keys. `others` are its other fields."""
    given = {each.name: values[key] for key, each in settings_of(kind).items() if key in values}
    return kind(**given | others)


def settings_flags(settings: object) -> list[str]:
    """The flags that give another process the same settings."""
    values = {
        flag_name(key): getattr(settings, each.name) for key, each in settings_of(type(settings)).items()
    }
    given = ((flag, value) for flag, value in values.items() if value is not None and value is not False)
    return [flag if value is True else f"{flag}={value}" for flag, value in given]


def changed_flags(settings: object) -> list[str]:
    """The names of the flags whose values are not the defaults."""
    declared = settings_of(type(settings)).items()
    return [flag_name(key) for key, each in declared if getattr(settings, each.name) != each.default]


def flag_name(key: str) -> str:
    return "--" + key.lstrip("-").replace("_", "-")


def number(kind: type[N], low: float, high: float = math.inf) -> Callable[[str], N]:
    def number(text: str) -> N:
        if not low <= kind(text) <= high:
            most = f" and at most {high}" if high < math.inf else ""
            raise ArgumentTypeError(f"must be at least {low}{most}")
        return kind(text)

    return number


def text(text: str) -> str:
    if not text or any("\ud800" <= char <= "\udfff" for char in text):
        raise ArgumentTypeError("must be UTF-8 text, and not empty")
    return text
