"""Keeps secrets and private paths out of a report that may be pasted in public."""

import re
import socket
from collections.abc import Mapping, Sequence

from dpmesh._config.flags import read_flags

_HIDDEN = "..."
_SECRET_NAME = re.compile(
    r"passw|secret|apikey|credential|(^|[-_.])(token|keys?|auth\w*|headers)($|[-_.])", re.I
)
_PLAIN_VALUE = re.compile(r"[\d.,]{1,16}[A-Za-z]?|[a-z][a-z\d_-]{0,15}")
_ADDRESS = re.compile(r"\b\w+://\S+|\b\d{1,3}(\.\d{1,3}){3}\b|(?<![\w:])[\da-f]{0,4}(:[\da-f]{0,4}){3,7}\b")
_FOLDERS = re.compile(r"(?<![\w/])(?!/dev/shm/|/v1/)~?/([^\s/'\"]+/)+")
_REPLICA_ID = re.compile(r"(?<![\w/.-])[A-Za-z\d-]{1,12}-[\da-f]{4}-(?=\d+\b)")  # its start names the host
_SHORTEST_SECRET = 6  # a shorter value would match parts of ordinary words


class Redaction:
    """Shows a flag's value only if it is a number or a short word, and the flag's name suggests no secret."""

    def __init__(self, flags: Sequence[str], environ: Mapping[str, str]) -> None:
        self.flags: list[str] = []
        hidden = [value for name, value in environ.items() if _SECRET_NAME.search(name)]
        for flag in read_flags(flags):
            self.flags += [flag.words[0].partition("=")[0]] if flag.name else []
            for value in flag.values:
                is_shown = _PLAIN_VALUE.fullmatch(value) and not _SECRET_NAME.search(flag.name)
                self.flags.append(value if is_shown else _HIDDEN)
                hidden += [] if is_shown else [value, *re.findall(r':\s*"([^"]+)"', value)]
        self._hidden = sorted(
            (each for each in hidden if len(each) >= _SHORTEST_SECRET), key=len, reverse=True
        )

    def clean(self, text: str) -> str:
        """For text that may quote a flag or a variable, such as an engine's last words."""
        for value in self._hidden:
            text = text.replace(value, _HIDDEN)
        host = re.escape(socket.gethostname().partition(".")[0])
        text = re.sub(rf"\b{host}(\.[\w-]+)*\b", _HIDDEN, _REPLICA_ID.sub("", text))
        return _FOLDERS.sub(f"{_HIDDEN}/", _ADDRESS.sub(_HIDDEN, text))
