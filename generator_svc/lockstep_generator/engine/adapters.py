"""The adapters that requests may name. A sequence keeps the one that it was accepted with."""

import threading
from collections.abc import Callable
from weakref import WeakSet

from lockstep.errors import NotFoundError
from lockstep_generator.data.adapter import Adapter
from lockstep_generator.scheduling.sequence import Sequence, State


class Adapters:
    """Any thread may use `loaded`, `find` and `bind`. The rest belongs to the engine's."""

    def __init__(self) -> None:
        self.loaded: dict[str, Adapter] = {}  # Replaced on each change, so readers need no lock.
        # Weak, since a sequence may be accepted and then dropped before the engine has seen it.
        self._users: dict[Adapter, WeakSet[Sequence]] = {}
        self._lock = threading.Lock()

    def find(self, name: str) -> Adapter:
        if (adapter := self.loaded.get(name)) is None:
            names = ", ".join(map(repr, sorted(self.loaded))) or "none"
            raise NotFoundError(
                f"No adapter is named {name[:100]!r}. Loaded adapters: {names}.", "adapter"
            )
        return adapter

    def bind(self, name: str, new_sequence: Callable[[Adapter], Sequence]) -> Sequence:
        """Make a sequence with that adapter, which is not released until the sequence ends."""
        with self._lock:
            adapter = self.find(name)
            self._users[adapter].add(sequence := new_sequence(adapter))
        return sequence

    def load(self, adapter: Adapter) -> None:
        """It replaces any other of its name."""
        with self._lock:
            self._users[adapter] = WeakSet()
            self.loaded = self.loaded | {adapter.name: adapter}
        self.release_unused()

    def unload(self, name: str) -> None:
        with self._lock:
            gone = self.find(name)
            self.loaded = {key: it for key, it in self.loaded.items() if it is not gone}
        self.release_unused()

    def release_unused(self) -> None:
        """Free the adapters that were unloaded or replaced, once their last sequence has ended."""
        if len(self._users) == len(self.loaded):
            return
        # No sequence can be bound to these any more, so this takes no lock.
        for adapter in self._users.keys() - self.loaded.values():
            if all(sequence.state is State.FINISHED for sequence in self._users[adapter]):
                del self._users[adapter]
                adapter.release()
