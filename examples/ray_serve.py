"""A Ray Serve deployment in front of a mesh. With the mesh up:

    serve run examples.ray_serve:app scheduler=HEAD:7070
    curl http://127.0.0.1:8000/ -d 'Some text to shorten.'

Serve's replicas need no GPU. Each takes its key from DPCTL_TOKEN on its own node.
"""

from ray import serve
from starlette.responses import PlainTextResponse, StreamingResponse

import dpmesh


@serve.deployment(max_ongoing_requests=1000, ray_actor_options={"num_cpus": 0})  # the mesh does the queueing
class Summarizer:
    def __init__(self, scheduler):
        self.mesh = dpmesh.connect(scheduler)

    async def __call__(self, request):
        text = (await request.body()).decode(errors="replace")
        answer = self.mesh.chat([{"role": "user", "content": f"Shorten this: {text}"}], max_tokens=100)
        try:
            first = await anext(answer)  # before the status is sent, so that a refusal can be told
        except dpmesh.MeshError as error:
            return PlainTextResponse(error.message, 503 if error.retryable else 400)

        async def pieces():
            yield "".join(output.text for output in first.outputs)
            async for response in answer:
                yield "".join(output.text for output in response.outputs)

        return StreamingResponse(pieces(), media_type="text/plain")


def app(args):
    return Summarizer.bind(args.get("scheduler"))
