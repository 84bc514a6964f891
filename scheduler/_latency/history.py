"""Remembers what recent requests turned out to be: their true sizes and the lengths of their outputs."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence

_REMEMBERED_OUTPUTS = 256  # for each size of prompt
_FIRST_GUESS = [round(2 ** (half / 2)) for half in range(8, 24)]  # from 16 to 2,900 tokens
_SIZE_MEMORY = 0.95


class History:
    """One served name's ratio of true to estimated tokens, and its output lengths by size of prompt."""

    def __init__(self) -> None:
        self.token_scale = 1.0  # the engine's tokens for each estimated one
        self._true = self._estimated = 100.0
        self._outputs: dict[int, tuple[list[int], deque[int]]] = {}  # sorted, and oldest first

    def note_prompt(self, estimated_tokens: int, true_tokens: int) -> None:
        # Media and chat templates add tokens that say nothing of the next prompt's text.
        self._true = _SIZE_MEMORY * self._true + min(true_tokens, 4 * estimated_tokens)
        self._estimated = _SIZE_MEMORY * self._estimated + estimated_tokens
        if self._estimated > 1:
            self.token_scale = max(0.25, self._true / self._estimated)

    def outputs(self, prompt_tokens: int) -> Sequence[int]:
        """Sorted lengths for prompts within a factor of four of this size. The list is kept up to date."""
        return self._class_of(prompt_tokens)[0]

    def note_output(self, prompt_tokens: int, output_tokens: int) -> None:
        ordered, by_age = self._class_of(prompt_tokens)
        insort(ordered, output_tokens)
        by_age.append(output_tokens)
        if len(by_age) > _REMEMBERED_OUTPUTS:
            del ordered[bisect_left(ordered, by_age.popleft())]

    def _class_of(self, prompt_tokens: int) -> tuple[list[int], deque[int]]:
        size = prompt_tokens.bit_length() // 2
        if size not in self._outputs:
            self._outputs[size] = (list(_FIRST_GUESS), deque(_FIRST_GUESS))
        return self._outputs[size]
