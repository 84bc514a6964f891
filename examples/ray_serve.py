"""A Ray Serve deployment in front of a mesh. On the head of a Ray cluster:

dpctl ray up MODEL --port 8001     # Serve takes port 8000
serve run examples.ray_serve:app
curl http://127.0.0.1:8000/ -d 'Some text to shorten.'
"""

from ray import serve
from starlette.responses import PlainTextResponse, StreamingResponse

import dpmesh

# Beside the scheduler and its token. On a GPU node, it would keep that node from being removed.
ON_THE_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}


@serve.deployment(ray_actor_options=ON_THE_HEAD, max_ongoing_requests=1000)  # the mesh does the queueing
class Summarizer:
    def __init__(self):
        self.mesh = dpmesh.connect()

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


app = Summarizer.bind()
