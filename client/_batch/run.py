"""Takes a batch from its input file to its output file."""

import re
from collections.abc import Iterator

from dpmesh._bodies import to_json
from dpmesh.client._batch.bar import progress
from dpmesh.client._batch.dispatch import BatchReply, BatchRequest, Dispatcher
from dpmesh.client._batch.order import ordered
from dpmesh.client._batch.reading.source import RowPosition, Source
from dpmesh.client._batch.writing.output import OutputFile
from dpmesh.client._client import Client

_OUTPUT_TOKENS = re.compile(rb'"(?:completion|output)_tokens": ?(\d+)')


async def run(client: Client, source: Source, output: OutputFile, default_model: str = "") -> None:
    """Does the rows that the output lacks. `default_model` holds even if another joins the mesh meanwhile."""

    def requests() -> Iterator[BatchRequest[RowPosition]]:
        for place in ordered(source.outlines(output.is_done), source.count - output.stock.done):
            row = source.row(place)
            model = "" if row.body.get("model") else default_model
            yield BatchRequest(place, row.path, to_json(row.body), model, row.problem)

    async def on_reply(place: RowPosition, reply: BatchReply) -> None:
        output.write(place, reply)
        tokens = _OUTPUT_TOKENS.search(reply.body, max(0, reply.body.rfind(b'"usage"')))
        advance(int(tokens[1]) if tokens else 0)

    with progress("rows", source.count, output.stock.done) as advance:
        await Dispatcher(client).run(requests(), on_reply)
