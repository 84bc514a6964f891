"""Learns how quickly KV reaches a model's GPUs by one way: from host memory, or from a peer."""

_MEMORY = 0.95  # for each transfer
_MEMORY_AFTER_TRIAL = 0.1
_FIRST_TRIAL, _LAST_TRIAL = 8, 512  # requests that do without, before one tries again


class TransferSpeed:
    """The seconds that a token has lately taken. A way that is too slow is tried ever more rarely."""

    def __init__(self) -> None:
        self.token_s = 0.0  # so that an unknown way is tried
        self._seconds = self._tokens = 0.0
        self._declined, self._trial_after = 0, _FIRST_TRIAL

    @property
    def _is_due_a_trial(self) -> bool:
        return self._declined >= self._trial_after

    def transfer_s(self, tokens: int, computing_s: float) -> float:
        """A trial is hoped to take half as long as computing, or it would never be chosen."""
        known_s = tokens * self.token_s
        return min(known_s, computing_s / 2) if self._is_due_a_trial else known_s

    def note_choice(self, *, taken: bool) -> None:
        """Call it for each request that could have gone this way."""
        if not taken:
            self._declined += 1
            return
        if self._is_due_a_trial:  # what is known is old, and should give way to the result
            self._trial_after = min(_LAST_TRIAL, 2 * self._trial_after)
            self._seconds *= _MEMORY_AFTER_TRIAL
            self._tokens *= _MEMORY_AFTER_TRIAL
        else:
            self._trial_after = _FIRST_TRIAL
        self._declined = 0

    def observe(self, tokens: int, seconds: float) -> None:
        self._seconds, self._tokens = _MEMORY * self._seconds + seconds, _MEMORY * self._tokens + tokens
        self.token_s = self._seconds / self._tokens
