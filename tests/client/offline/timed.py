"""A script with two replicas of the newest vLLM, on the timed executor. It fails by raising."""

import inspect
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import vllm
from vllm.sampling_params import BeamSearchParams

import dpmesh
from dpmesh import SamplingParams
from dpmesh.client._offline.bridge import shared_bridge
from tests.support.waiting import wait_until

warnings.filterwarnings("error", "dpmesh leaves out")
ENGINE = {"enforce_eager": True, "distributed_executor_backend": "timed_executor.TimedExecutor"}
llm = dpmesh.LLM(sys.argv[1], replicas=2, max_model_len=2048, reasoning_parser="granite", **ENGINE)


def tokens(results):
    return [output.token_ids for result in results for output in result.outputs]


# Each of this version's methods and arguments is there, or has a reason not to be.
for name, method in inspect.getmembers(vllm.LLM, callable):
    if not name.startswith("_"):
        try:
            ours = inspect.signature(getattr(dpmesh.LLM, name, None) or getattr(llm, name)).parameters
        except AttributeError as error:
            assert f"has no {name}: " in str(error), error  # noqa: PT017
        else:
            assert inspect.signature(method).parameters.keys() <= ours.keys(), name
assert tokens(llm.generate("a", vllm.SamplingParams(seed=1))) == tokens(
    llm.generate("a", SamplingParams(seed=1))
)
assert len(llm.beam_search(["a"], BeamSearchParams(2, 3), priority=0)[0].sequences) == 2

# A large n is split between the replicas, and each sample keeps its seed.
(wide,) = llm.generate("a", SamplingParams(n=64, seed=5, max_tokens=4, logprobs=1))
assert (wide.metrics, [output.index for output in wide.outputs]) == (None, list(range(64)))
assert tokens([wide]) == tokens(
    llm.generate(["a"] * 64, [SamplingParams(seed=5 + n, max_tokens=4) for n in range(64)])
)

# A reasoning parser splits a chat's text, and not a completion's.
said = "Here is my thought process: Hm. Here is my response: Yes."
script = llm.get_tokenizer().encode(said)
scripted = SamplingParams(max_tokens=len(script), extra_args={"script": script})
(answer,) = llm.chat([{"role": "user", "content": "Well?"}], scripted)[0].outputs
assert (answer.reasoning.strip(), answer.text.strip()) == ("Hm.", "Yes."), answer
assert llm.generate("Well?", scripted)[0].outputs[0].text == said

# A value of the wrong type never reaches the engine core.
(bad, good) = llm.generate(["a", "b"], [SamplingParams(stop_token_ids=["x"]), SamplingParams()])
assert (str(bad.error).startswith("stop_token_ids: "), good.error) == (True, None), bad

# The death of a replica costs no prompt its answer.
prompts, long = [f"prompt {n}" for n in range(16)], SamplingParams(temperature=0, max_tokens=1000, logprobs=1)
expected = llm.generate(prompts, long)
with ThreadPoolExecutor() as pool:
    call = pool.submit(llm.generate, prompts, long)
    wait_until(lambda: all(each.load.running for each in shared_bridge().run(llm._session.client.replicas())))
    core = next(each for each in psutil.Process().children(recursive=True) if "EngineCore" in each.name())
    core.kill()
    found = call.result()
assert [each.error for each in found] == [None] * len(prompts)
for field in ("token_ids", "text", "logprobs", "finish_reason"):
    assert [getattr(r.outputs[0], field) for r in found] == [
        getattr(r.outputs[0], field) for r in expected
    ], field
assert [each.prompt for each in found] == prompts
llm.close()
