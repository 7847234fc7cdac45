"""Keeps a few huge requests from filling the queue against all the small ones."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_FIRST_SEQUENCES = 16


class QueueShares:
    """A request's first sequences meet a queue in which only other requests' first ones count.

    Its later sequences meet the whole queue. So the generator holds at most twice what it would.
    """

    def __init__(self) -> None:
        self._sequences = Counter[object]()
        self._later = 0

    @contextmanager
    def holding(self, request: object) -> Iterator[int]:
        """Count one sequence while the block lasts. Yields how many the queue should not count."""
        self._sequences[request] += 1
        is_later = self._sequences[request] > _FIRST_SEQUENCES
        self._later += is_later
        try:
            yield 0 if is_later else self._later
        finally:
            self._later -= self._sequences[request] > _FIRST_SEQUENCES
            self._sequences[request] -= 1
            if not self._sequences[request]:
                del self._sequences[request]
