"""Reads a command line that was written for `vllm serve`, in each of the spellings that vLLM takes."""

from argparse import ArgumentParser
from collections.abc import Sequence
from itertools import takewhile

from dpmesh._config.flags import SHIM_FLAGS, Flag, last_flag, read_flags
from dpmesh._config.serve_flags import with_config

_ALWAYS_ON = "enable-ssl-refresh"


def respelt(words: Sequence[str], parser: ArgumentParser) -> list[str]:
    """The words after a serving command, with that command's own flags as its `parser` declares them."""
    if not any(action.dest == "model" for action in parser._actions):
        return _own_spellings(words, parser, takes_many_keys=True)
    most_keys = max((len(flag.values) for flag in read_flags(words) if flag.name == "api-key"), default=0)
    words = with_config(words)
    named, has_operand = last_flag(words, "model"), _has_operand(words, parser)
    has_file = any(last_flag(words, name) for name in ("f", "file"))
    # In `--api-key KEY MODEL`, only the first word is a key. To guess wrong would make a key of a name.
    if not (has_operand or has_file) and most_keys > (1 if named else 2):
        parser.error("put MODEL before --api-key, or give each key its own --api-key")
    if named and named.values and not has_operand:
        words, has_operand = [named.values[0], *words], True
    words = [word for flag in read_flags(words) if flag.name != "model" for word in flag.words]
    if "--drain-timeout" in parser._option_string_actions and not last_flag(words, "drain-timeout"):
        wanted = last_flag(words, "shutdown-timeout")
        words += [f"--drain-timeout={value}" for value in (wanted.values[:1] if wanted else ())]
    return _own_spellings(words, parser, takes_many_keys=has_operand or has_file)


def _has_operand(words: Sequence[str], parser: ArgumentParser) -> bool:
    """Whether MODEL stands before the first of the engine's flags."""
    actions = parser._option_string_actions
    leading = takewhile(lambda flag: not flag.name or f"--{flag.name}" in actions, read_flags(words))
    return any(
        len(flag.values) > (bool(flag.name) and actions[f"--{flag.name}"].nargs != 0)
        for flag in leading
        if flag.name != "api-key"
    )


def _own_spellings(words: Sequence[str], parser: ArgumentParser, *, takes_many_keys: bool) -> list[str]:
    flags, has_shim = read_flags(words), "--ssl-certfile" in parser._option_string_actions
    last_word_is_no = {flag.name: flag.negated for flag in flags}
    respelt: list[str] = []
    for flag in flags:
        action = parser._option_string_actions.get(f"--{flag.name}")
        if (flag.name == _ALWAYS_ON and has_shim) or (
            action and action.nargs == 0 and flag.name in SHIM_FLAGS and last_word_is_no[flag.name]
        ):
            respelt += flag.values
        elif action and flag.name == "api-key" and takes_many_keys and flag.values:
            respelt += [f"--api-key={key}" for key in flag.values]
        else:
            respelt += _in_full(flag) if action and not flag.negated else flag.words
    return respelt


def _in_full(flag: Flag) -> list[str]:
    _, equals, value = flag.words[0].partition("=")
    return [f"--{flag.name}{equals}{value}", *flag.words[1:]]
