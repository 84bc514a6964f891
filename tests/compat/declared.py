"""These functions read the facts that the installed dpmesh declares: its Python names and dpctl's flags.

A release's own Python runs this file to record it, so it imports nothing from the tests.
"""

import argparse
import dataclasses
import inspect
import json
import os
import sys
from contextlib import suppress
from importlib.metadata import entry_points
from unittest import mock

import dpmesh

PROTOCOLS = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__")
NUMBERS = ("0", "0.5", "1", "1000")  # tried on each flag that takes a number


def python():
    facts = {}
    for name in dpmesh.__all__:
        value = getattr(dpmesh, name)
        facts |= (_class if inspect.isclass(value) else _function)(f"dpmesh.{name}", value)
    return facts


def _class(name, cls):
    builtin = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    facts = {name: ["class", *["exception"] * issubclass(cls, Exception)]}
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    facts[name] += ["dataclass"] if fields else []
    example = cls(0, "") if cls is dpmesh.MeshError else cls  # its attributes are set in __init__
    for member in {*dir(example), *fields} - set(dir(builtin)) | {"__init__"}:
        if member in PROTOCOLS or not member.startswith("_"):
            value = getattr(cls, member, None)
            if inspect.isroutine(value):
                unbound = not isinstance(inspect.getattr_static(cls, member), classmethod | staticmethod)
                facts |= _function(f"{name}.{member}", value, skip=int(unbound))
                facts[f"{name}.{member}"] += [] if unbound else ["callable on the class"]
            else:
                facts[f"{name}.{member}"] = ["attribute", *["field"] * (member in fields)]
    return facts


def _function(name, function, skip=0):
    """An async generator is called like a plain function that returns one, so both are sync."""
    own = ["async" if inspect.iscoroutinefunction(function) else "sync"]
    facts = {name: own}
    for index, each in enumerate(list(inspect.signature(function).parameters.values())[skip:]):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            own.append("takes *args" if each.kind is each.VAR_POSITIONAL else "takes **kwargs")
            continue
        about = facts[f"{name}({each.name})"] = []
        about += [] if each.kind is each.KEYWORD_ONLY else [f"position {index}"]
        about += [] if each.kind is each.POSITIONAL_ONLY else ["keyword"]
        if each.default is each.empty:
            own.append(f"needs {each.name}")
        else:
            about.append(f"default {each.default!r}")
    return facts


def dpctl():
    return _command("dpctl", _root_parser())


def _root_parser():
    """Runs `dpctl --help` as far as its parser, wherever in the package that lives."""

    class Found(BaseException):
        pass

    def stop(parser, *_, **__):
        raise Found(parser)

    (script,) = entry_points(group="console_scripts", name="dpctl")
    with (
        mock.patch.dict(os.environ, DPCTL_SCHEDULER=""),
        mock.patch.object(sys, "argv", ["dpctl", "--help"]),
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop),
    ):
        try:
            script.load()()
        except Found as found:
            return found.args[0]
    raise AssertionError("dpctl ended without calling argparse")


def _command(name, parser):
    facts, position = {name: []}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                facts |= _command(f"{name} {word}", inner)
        elif action.help != argparse.SUPPRESS or "--names" in action.option_strings:  # saved scripts use it
            position += not action.option_strings
            spellings = action.option_strings or [f"argument {position}"]
            facts |= {f"{name} {each}": _argument(parser, action) for each in spellings}
            facts[name] += [f"needs {spellings[0]}"] * action.required
    return facts


def _argument(parser, action):
    about = ["switch" if action.nargs == 0 else "value"]
    about += ["repeats"] if isinstance(action, argparse._AppendAction) else []
    about += [f"choice {choice}" for choice in action.choices or ()]
    if not action.required and action.default != argparse.SUPPRESS:
        default = action.default
        about.append(f"default {default:g}" if type(default) is float else f"default {default}")
    for text in NUMBERS if action.type else ():
        with suppress(argparse.ArgumentError):
            if isinstance(parser._get_value(action, text), int | float):
                about.append(f"takes {text}")
    return about


if __name__ == "__main__":
    print(json.dumps({"python": python(), "dpctl": dpctl()}))
