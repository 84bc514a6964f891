"""An answer about an image continues, on the real weights of a small vision model."""

import base64

import pytest

from tests.continuation.cutting import check_cuts
from tests.continuation.shapes import Shape
from tests.support.engines import BOOT_LIMIT_S, REAL_ENV, REAL_FLAGS, real_bin
from tests.support.processes import starting_up

pytestmark = [pytest.mark.vllm, pytest.mark.extra]
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FLAGS = [
    "--name",
    "m",
    "--max-model-len",
    1024,
    "--skip-mm-profiling",
    "--limit-mm-per-prompt",
    '{"image": 1}',
]
FLAGS += ["--mm-processor-kwargs", '{"size": {"longest_edge": 512}, "do_image_splitting": false}']
STRIPES = b"P6 64 64 255\n" + (b"\xff\0\0" * 512 + b"\0\0\xff" * 512) * 4


async def test_an_answer_about_an_image_is_unchanged_by_two_cuts():
    url = f"data:image/x-portable-pixmap;base64,{base64.b64encode(STRIPES).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Describe it fully."}]
    body = {"messages": [{"role": "user", "content": parts}], "min_tokens": 20, "presence_penalty": 1}
    with starting_up(MODEL, *FLAGS, *REAL_FLAGS, bin=real_bin(), env=REAL_ENV) as up:
        shape = Shape("chat", body | {"logprobs": True}, tokens=20)
        await check_cuts(up.wait_ready(BOOT_LIMIT_S).scheduler, shape, [(3, 3)], hows=["kill"])
