"""Takes a batch from its input file to its output file."""

import re
from collections.abc import Iterator, Sequence

from dpmesh._bodies import to_json
from dpmesh._errors import UsageError
from dpmesh.client._batch.bar import progress
from dpmesh.client._batch.dispatch import BatchReply, BatchRequest, Dispatcher
from dpmesh.client._batch.order import ordered
from dpmesh.client._batch.output import OutputFile
from dpmesh.client._batch.source import RowPosition, Source
from dpmesh.client._client import Client
from dpmesh.v1.fleet_pb2 import ModelStatus

_OUTPUT_TOKENS = re.compile(rb'"(?:completion|output)_tokens": ?(\d+)')
_Key = tuple[RowPosition, str | int | None]


def main_model(source: Source, served: Sequence[ModelStatus]) -> str:
    """The first served model that the rows ask for. Without one, every row would become an error."""
    known = {name: model.model for model in served for name in (model.model, *model.aliases)}
    if len(served) == 1:
        known[""] = served[0].model
    wanted = source.models()
    for name in wanted:
        if name in known:
            return known[name]
    if not wanted:
        return ""
    names = ", ".join(repr(model.model) for model in served) or "nothing"
    asked = f"ask for model {wanted[0][:100]!r}" if wanted[0] else "name no model"
    raise UsageError(f"the rows of {source.path} {asked}, but the mesh serves {names}; see --name")


async def run(client: Client, source: Source, output: OutputFile, default_model: str = "") -> None:
    """Does the rows that the output lacks. `default_model` holds even if another joins the mesh meanwhile."""

    def requests() -> Iterator[BatchRequest[_Key]]:
        for place in ordered(source.outlines(output.is_done), source.count - output.done):
            row = source.row(place)
            model = "" if row.body.get("model") else default_model
            yield BatchRequest((place, row.custom_id), row.path, to_json(row.body), model, row.problem)

    async def on_reply(key: _Key, reply: BatchReply) -> None:
        output.write(*key, reply)
        tokens = _OUTPUT_TOKENS.search(reply.body, max(0, reply.body.rfind(b'"usage"')))
        advance(int(tokens[1]) if tokens else 0)

    with progress("rows", source.count, output.done) as advance:
        await Dispatcher(client).run(requests(), on_reply)
