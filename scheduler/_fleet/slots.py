"""Guesses which LoRA adapters one replica has on its GPU, from the requests that it was given."""

from collections.abc import Iterable


class AdapterSlots:
    """One replica's `max_loras` slots, which the adapter used longest ago gives up first."""

    def __init__(self, names: Iterable[str], slots: int, earlier: "AdapterSlots | None") -> None:
        self._names = frozenset(names)
        self._slots = max(1, slots)
        self._users: dict[str, int] = earlier._users if earlier else {}  # the one used longest ago first

    def must_load(self, model: str) -> bool:
        return model in self._names and model not in self._users

    def has_slot_for(self, model: str) -> bool:
        """Without one, the engine would hold the request until another adapter's requests had all ended."""
        return not self.must_load(model) or sum(map(bool, self._users.values())) < self._slots

    def take(self, model: str) -> None:
        if model in self._names:
            self._users[model] = self._users.pop(model, 0) + 1
            self._evict()

    def give_back(self, model: str) -> None:
        if self._users.get(model):
            self._users[model] -= 1
            self._evict()

    def _evict(self) -> None:
        if (excess := len(self._users) - self._slots) > 0:
            for unused in [name for name, users in self._users.items() if not users][:excess]:
                del self._users[unused]
