"""Sample inputs, and a batch that is answered with no mesh."""

import json
from contextlib import contextmanager

from dpmesh._bodies import to_json
from dpmesh._errors import invalid
from dpmesh.client._batch.dispatch import BatchReply
from dpmesh.client._batch.reading.recipe import Recipe
from dpmesh.client._batch.reading.source import open_source
from dpmesh.client._batch.writing.output import open_output

LINES = [
    '{"custom_id": "é1", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Où est le café ?"}}',
    '{"prompt": "海\u2028\u0085 🌊", "max_tokens": 3}',
    '{"messages": [{"role": "user", "content": "naïve"}]}',
]
CLEAN = "".join(f"{line}\n" for line in LINES).encode()
SETTINGS = {"model": "m"}


def jsonl(rows):
    return b"".join(to_json(row) + b"\n" for row in rows)


def loaded(data):
    return [json.loads(line) for line in data.splitlines()]


def read(path, data=None, format=None, **recipe):
    """The hashes of the rows, and the rows."""
    if data is not None:
        path.write_bytes(data)
    with open_source(path, Recipe(**recipe), format) as opened:
        return opened.hashes, [opened.row(each.key) for each in opened.outlines(lambda _: False)]


@contextmanager
def batch(folder, data=CLEAN, settings=SETTINGS, output="out", redo_errors=False, **recipe):
    (folder / "in").write_bytes(data)
    with (
        open_source(folder / "in", Recipe(**recipe)) as opened,
        open_output(folder / output, opened, [settings], redo_errors=redo_errors) as written,
    ):
        yield opened, written


def answer(opened, written, rng=None, most=None):
    """Returns the numbers of the rows that it had to do. It echoes each prompt, but fails one of "bad"."""
    places = [each.key for each in opened.outlines(written.is_done)]
    places = (rng.sample(places, len(places)) if rng else places)[:most]
    for place in places:
        row = opened.row(place)
        prompt = row.body.get("prompt", "海")
        problem = row.problem or ("no" if prompt == "bad" else "")
        body = json.dumps({"choices": [{"text": prompt}]}, indent=1).encode()
        written.write(place, BatchReply("r", 200, body, invalid(problem) if problem else None))
    return [place.number for place in places]


def complete(folder, *args, rng=None, **options):
    with batch(folder, *args, **options) as (opened, written):
        done = answer(opened, written, rng)
        written.finish()
    return sorted(done)
