"""Reranking, classifying and transcribing on real weights, beside plain `vllm serve`."""

import shutil
import subprocess
from pathlib import Path

import aiohttp
import openai
import pytest

from tests.parity.comparing import aspects, differences, is_excused, unequal
from tests.parity.servers import side_by_side
from tests.support.engines import REAL_ENV, REAL_FLAGS, named_vllm, real_bin, require

pytestmark = [pytest.mark.vllm, pytest.mark.extra]
QUERY = "What is the capital of France?"
DOCUMENTS = ["Bread needs flour and water.", "Paris is the capital of France.", "Berlin lies on the Spree."]


@pytest.fixture
def both(tmp_path):
    return lambda *words: side_by_side(
        *words, *REAL_FLAGS, bin=real_bin(), env=REAL_ENV | named_vllm(tmp_path)
    )


async def same_answer(urls, path, body):
    """Returns it. Scores are rounded, since they depend a little on which prompts share a step."""
    found, usual = [], differences()["Every reply"]
    async with aiohttp.ClientSession() as http:
        for url in urls:
            async with http.post(url + path, json=body) as response:
                assert response.status == 200, await response.text()
                found.append(aspects(response.status, response.headers, await response.read()))
                answer = await response.json()
    for key in unequal(*found):
        assert is_excused(key, usual) or found[0][key] == pytest.approx(found[1][key], abs=1e-4), (path, key)
    return answer


async def test_rerank_score_and_classify_give_plain_vllms_answers(both):
    with both("cross-encoder/ms-marco-MiniLM-L6-v2", "--served-model-name", "m") as (up, plain):
        urls = (plain, up.url)
        for path in ("/rerank", "/v1/rerank", "/v2/rerank", "/invocations"):
            ranked = await same_answer(urls, path, {"model": "m", "query": QUERY, "documents": DOCUMENTS})
            assert ranked["results"][0]["index"] == 1
        for path in ("/score", "/v1/score"):
            assert len((await same_answer(urls, path, {"text_1": QUERY, "text_2": DOCUMENTS}))["data"]) == 3
        classified = await same_answer(urls, "/classify", {"input": DOCUMENTS})
        assert len({each["probs"][0] for each in classified["data"]}) == 3
        await same_answer(urls, "/pooling", {"input": DOCUMENTS, "task": "classify"})


async def test_a_transcription_is_plain_vllms(both, tmp_path):
    speak, speech = require(Path(shutil.which("espeak-ng") or "/usr/bin/espeak-ng")), tmp_path / "speech.wav"
    subprocess.run([speak, "-s", "130", "-w", speech, "Good morning. How are you today?"], check=True)  # noqa: ASYNC221
    with both("openai/whisper-tiny", "--served-model-name", "m") as (up, plain):
        heard = []
        for url in (plain, up.url):
            async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as sdk:
                asked = {"model": "m", "file": speech, "temperature": 0}
                whole = await sdk.audio.transcriptions.create(**asked, language="en")
                stream = await sdk.audio.transcriptions.create(**asked, language="en", stream=True)
                pieces = [event.choices[0]["delta"]["content"] async for event in stream]
                translated = await sdk.audio.translations.create(**asked)
                with pytest.raises(openai.BadRequestError) as refused:
                    await sdk.audio.transcriptions.create(model="m", file=("a.wav", b"not sound"))
            heard.append((whole.to_dict(), "".join(pieces), translated.text, refused.value.body))
        assert heard[0] == heard[1]
        assert "morning" in whole.text.lower()
