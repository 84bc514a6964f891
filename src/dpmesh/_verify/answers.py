"""Judges the mesh's greedy answers by plain vLLM.

The last bits of an engine's sums depend on what else is in its batch, so two near-equal tokens may swap.
After such a swap, plain vLLM is asked again from the mesh's token, and so every token is judged.
"""

from collections.abc import Sequence

from dpmesh._verify.check import Failed
from dpmesh._verify.completions import Completions, GreedyAnswer, all_of

PROMPTS = (
    "The three largest cities in Europe are",
    "def is_prime(n):\n",
    "Translate into French: the library opens at nine.\n",
    "東京は日本の",
    "Count upwards: " + " ".join(map(str, range(1, 40))),
    "Q: Why does ice float on water?\nA:",
)
ANSWER_TOKENS = 24
_TOP = 20  # the most that vLLM gives by default
_TIE_LOGPROB = 0.5  # a few steps of a bfloat16 logit
_TIES_SHARE, _FEW_TIES = 0.1, 3


async def count_swaps(plain: Completions, answers: Sequence[GreedyAnswer]) -> int:
    """Raises Failed for a token that numerics cannot explain."""
    return sum(await all_of(_swaps(plain, answer) for answer in answers))


async def _swaps(plain: Completions, answer: GreedyAnswer) -> int:
    tokens, agreed, swaps = answer.tokens, 0, 0
    prompt_ids: list[int] = []
    while agreed < len(tokens):
        asked = [*prompt_ids, *tokens[:agreed]] or answer.prompt
        choice = await plain.with_odds(asked, len(tokens) - agreed, _TOP)
        prompt_ids = prompt_ids or choice["prompt_token_ids"]
        for expected, odds in zip(choice["token_ids"], choice["logprobs"]["top_logprobs"], strict=True):
            given, agreed = tokens[agreed], agreed + 1
            if given != expected:
                swaps, logprob = swaps + 1, odds.get(f"token_id:{given}")
                is_tie = logprob is not None and max(odds.values()) - logprob <= _TIE_LOGPROB
                if not is_tie or swaps > _FEW_TIES + _TIES_SHARE * len(tokens):
                    why = f"which makes {swaps} near ties" if is_tie else "and they are no near tie"
                    raise Failed(
                        f"replica {answer.replica_id} gave wrong tokens: token {agreed} of its answer to "
                        f"{answer.prompt[:40]!r} is {given}, where plain vLLM has {expected}, {why}"
                    )
                break
    return swaps
