"""Remembers what recent requests turned out to be: their true sizes and the lengths of their outputs."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence

from dpmesh.scheduler._request import Request

_REMEMBERED_OUTPUTS = 256  # for each size of prompt
_FIRST_GUESS = [round(2 ** (half / 2)) for half in range(8, 24)]  # from 16 to 2,900 tokens
_SIZE_MEMORY = 0.95


def _size_class(prompt_tokens: int) -> int:
    return prompt_tokens.bit_length() // 2


class _Scale:
    """The engine's tokens for each estimated one, lately. A prompt counts as at most `most` times itself."""

    def __init__(self, most: float) -> None:
        self.value, self._most = 1.0, most
        self._true = self._estimated = 100.0

    def note(self, estimated_tokens: float, true_tokens: float) -> None:
        self._true = _SIZE_MEMORY * self._true + min(max(0, true_tokens), self._most * estimated_tokens)
        self._estimated = _SIZE_MEMORY * self._estimated + estimated_tokens
        if self._estimated > 1:
            self.value = max(1 / self._most, self._true / self._estimated)


class History:
    """One served name's ratios of true to estimated tokens, and its output lengths by size of prompt."""

    def __init__(self) -> None:
        self._text = _Scale(4)  # a chat template's tokens say nothing of the next prompt's text
        self._media = _Scale(64)  # models give an image from tens of tokens to many thousands
        self._outputs: dict[int, tuple[list[int], deque[int]]] = {}  # sorted, and oldest first
        self._means: dict[int, tuple[float, int]] = {}  # and how many outputs each is of

    def token_scale(self, request: Request) -> float:
        """The engine's tokens for each that the caller has estimated."""
        if not request.media_tokens:
            return self._text.value
        media_share = request.media_tokens / request.prompt_tokens
        return media_share * self._media.value + (1 - media_share) * self._text.value

    def note_prompt(self, request: Request, true_tokens: int) -> None:
        text_tokens = request.prompt_tokens - request.media_tokens
        if request.media_tokens:
            self._media.note(request.media_tokens, true_tokens - text_tokens * self._text.value)
        else:
            self._text.note(text_tokens, true_tokens)

    def outputs(self, prompt_tokens: int) -> Sequence[int]:
        """Sorted lengths for prompts within a factor of four of this size. The list is kept up to date."""
        return self._class_of(prompt_tokens)[0]

    def mean_output(self, prompt_tokens: int) -> float:
        """Unlike `outputs`, it makes no first guess, and is zero until such a request has ended."""
        return self._means.get(_size_class(prompt_tokens), (0.0, 0))[0]

    def note_output(self, prompt_tokens: int, output_tokens: int) -> None:
        ordered, by_age = self._class_of(prompt_tokens)
        mean, count = self._means.get(size := _size_class(prompt_tokens), (0.0, 0))
        self._means[size] = mean + (output_tokens - mean) / (count + 1), min(count + 1, _REMEMBERED_OUTPUTS)
        insort(ordered, output_tokens)
        by_age.append(output_tokens)
        if len(by_age) > _REMEMBERED_OUTPUTS:
            del ordered[bisect_left(ordered, by_age.popleft())]

    def _class_of(self, prompt_tokens: int) -> tuple[list[int], deque[int]]:
        size = _size_class(prompt_tokens)
        if size not in self._outputs:
            self._outputs[size] = (list(_FIRST_GUESS), deque(_FIRST_GUESS))
        return self._outputs[size]
