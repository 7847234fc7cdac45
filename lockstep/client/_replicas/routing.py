"""Chooses among replicas: by load, keeping a shared prefix where it is cached."""

import random
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

_SHORTEST_PREFIX = 16  # A generator caches no less than a page.
_REMEMBERED_PREFIXES = 2**14
# A cached prefix is worth this much more load than the least loaded replica has.
_SLACK_FACTOR, _SLACK_SEQUENCES = 1.25, 4


class Candidate(Protocol):
    address: str

    @property
    def load(self) -> int: ...


C = TypeVar("C", bound=Candidate)


class Prefix(NamedTuple):
    cache_salt: str
    ids: Sequence[int]


class Router:
    """Remembers where it sent each prompt's first 16, 32, 64, ... ids. A wrong guess costs time."""

    def __init__(self) -> None:
        self._homes = OrderedDict[int, str]()  # Least recently used first.

    def choose(self, candidates: Sequence[C], prefix: Prefix | None = None) -> C:
        # Ties go by chance, so that several clients do not all pile on to one.
        chosen = min(candidates, key=lambda each: (each.load, random.random()))
        if prefix is None:
            return chosen
        most = chosen.load * _SLACK_FACTOR + _SLACK_SEQUENCES
        roomy = {each.address: each for each in candidates if each.load <= most}
        keys = list(_keys(prefix))
        for key in keys:  # The longest wins.
            chosen = roomy.get(self._homes.get(key, ""), chosen)
        for key in keys:
            self._homes[key] = chosen.address
            self._homes.move_to_end(key)
        while len(self._homes) > _REMEMBERED_PREFIXES:
            self._homes.popitem(last=False)
        return chosen


def _keys(prefix: Prefix) -> Iterator[int]:
    key, start, end = hash(prefix.cache_salt), 0, _SHORTEST_PREFIX
    while end <= len(prefix.ids):
        yield (key := hash((key, *prefix.ids[start:end])))
        start, end = end, 2 * end
