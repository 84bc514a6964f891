"""Compares two HTTP replies, but for ids, times and what the manual says is meant to differ."""

import json
import re

from tests.support.processes import ROOT

PAGE = ROOT / "docs" / "reference" / "vllm.md"
_IDS = re.compile(r"[0-9a-f]{8}-[0-9a-f-]{27}|[0-9a-f]{16,32}|(?<=msg_)\d+|(?<=modelperm-)\w+")
_TIMES = ("created", "created_at", "completed_at")
_OF_THE_CONNECTION = {"date", "content-length", "transfer-encoding", "connection"}


def table(heading):
    """The rows under that heading of the page, each as a list of its cells."""
    section = PAGE.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line[:1] == "|"
    ][2:]


def differences():
    """For each kind of request, what may differ: the status, the body, headers, or fields of the body."""
    return {
        request: set(re.findall("`(.*?)`", what)) for request, what, _why in table("Intended differences")
    }


def aspects(status, headers, body):
    """A reply as a mapping, whose keys end in the names that the table uses."""
    found = {("status",): status}
    for name in {name.lower() for name in headers} - _OF_THE_CONNECTION:
        found["header", name] = sorted(_IDS.sub("ID", value) for value in headers.getall(name))
    text = body.decode()
    if headers.get("content-type", "").startswith("text/event-stream"):
        return found | dict(
            _leaves(("body",), [_json(line.removeprefix("data: ")) for line in text.split("\n")])
        )
    return found | dict(_leaves(("body",), _json(text)))


def _json(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


def _leaves(path, value):
    if isinstance(value, dict | list) and value:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves((*path, key), 0 if key in _TIMES and inner else inner)
    else:
        yield path, _IDS.sub("ID", value) if isinstance(value, str) else value


def unequal(theirs, ours):
    missing = object()
    return {key for key in theirs | ours if theirs.get(key, missing) != ours.get(key, missing)}


def are_streams_of_unequal_length(*replies):
    if not all("text/event-stream" in str(reply.get(("header", "content-type"))) for reply in replies):
        return False
    return len({max(key[1] for key in reply if key[0] == "body") for reply in replies}) > 1


def is_excused(key, allowed):
    """A header is named in full, and a field with a dot before it."""
    names = {key[-1]} if key[0] != "body" else {"body", *(f".{part}" for part in key[1:])}
    return bool(names & allowed) or "everything" in allowed or (key[0] == "header" and "headers" in allowed)
