"""The pages of the KV cache: who holds them, and which are kept for their prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lockstep_generator.data.scores import Scores


def root_key(fingerprint: str, salt: str) -> bytes:
    """Where the chain of a sequence's page keys starts."""
    return hashlib.sha256(f"root{fingerprint}:{salt}".encode()).digest()


def page_key(previous: bytes, ids: Iterable[int]) -> bytes:
    """Names a full page by its ids and all before them. A collision would break the promise."""
    return hashlib.sha256(b"page" + previous + array("q", ids).tobytes()).digest()


@dataclass(eq=False, slots=True)
class Page:
    """One use of a place in the cache. The target and the draft have the same places."""

    index: int
    holders: int = 1
    key: bytes | None = None
    scores: Scores | None = None  # Of its own tokens, at `scored_at`.
    scored_at: float = 1.0  # A temperature.
    # Its place in the sliding layers' cache, for as long as it has one (windows.py).
    window_place: int | None = None
    window_holders: int = 0
    window_filled: bool = False


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.has_draft = np.zeros(size, bool)  # Whether the draft's keys and values are there too.
        # A stack, so that memory which was never touched is taken last.
        self._empty = list(reversed(range(size)))
        self._by_key: dict[bytes, Page] = {}
        self._idle: OrderedDict[Page, None] = OrderedDict()  # Cached and unheld, oldest first.

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def find(self, key: bytes) -> Page | None:
        return self._by_key.get(key)

    def take(self) -> Page:
        if self._empty:
            index = self._empty.pop()
        else:
            evicted, _ = self._idle.popitem(last=False)
            assert evicted.key is not None
            index = self._by_key.pop(evicted.key).index
        self.has_draft[index] = False
        return Page(index)

    def hold(self, page: Page) -> None:
        page.holders += 1
        self._idle.pop(page, None)

    def publish(self, page: Page, key: bytes) -> Page:
        """Offer a full page for reuse. Returns the page under that key, which may be a twin."""
        if key not in self._by_key:
            page.key, self._by_key[key] = key, page
        return self._by_key[key]

    def forget_cached(self) -> None:
        """No page can be found any more. One that is held stays valid for its holders."""
        self._empty += [page.index for page in self._idle]
        for page in self._by_key.values():
            page.key = page.scores = None
        self._by_key, self._idle = {}, OrderedDict()

    def release(self, pages: list[Page]) -> None:
        # Backwards, so that a prefix is evicted from its end.
        for page in reversed(pages):
            page.holders -= 1
            if page.holders == 0 and page.key is None:
                self._empty.append(page.index)
            elif page.holders == 0:
                self._idle[page] = None
