"""Who gets the next slot, and who gives one up. Requests are equals, whatever their size.

Lower priorities go first. Nobody starves: every so often the longest wait goes before any priority.
"""

import bisect
import heapq
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, count, islice

from lockstep_generator.scheduling.sequence import Sequence, State

# Priority is set aside once in this many admissions, and once in this many steps.
FAIR_TURN = 8
_REQUESTS_AT_ONCE = 32


@dataclass(eq=False)
class Group:
    """The sequences of one request. Both dicts are ordered sets, oldest first."""

    priority: int
    arrival: int
    waiting: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)
    running: dict[Sequence, None] = field(default_factory=dict)


_Rank = tuple[int, int, int, Group]


class FairQueue:
    def __init__(self, slots: int) -> None:
        # Both are ordered sets, oldest first.
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self._slots = slots
        # Up to this many slots count as one and are never taken away, so that the few samples of a
        # prompt run together and share its pages.
        self._slot_quantum = max(1, slots // _REQUESTS_AT_ONCE)
        self._groups: dict[tuple[str, int, int], Group] = {}
        self._ranks: list[_Rank] = []  # Of the groups that have a sequence waiting, in order.
        self._large: dict[Group, None] = {}  # Those that have more than the quantum.
        self._arrivals = count()
        self._overtaken = 0  # How often priority has passed over the longest wait.

    def group_of(self, sequence: Sequence) -> Group:
        return self._groups[_key(sequence)]

    def add(self, sequence: Sequence) -> None:
        if (key := _key(sequence)) not in self._groups:
            self._groups[key] = Group(sequence.request.priority, next(self._arrivals))
        with self._changing(sequence) as group:
            self.waiting[sequence] = group.waiting[sequence] = None

    def start(self, sequence: Sequence) -> None:
        longest = next(iter(self.waiting))
        if sequence is longest:
            self._overtaken = 0
        self._overtaken += sequence.request.priority < longest.request.priority
        with self._changing(sequence) as group:
            del self.waiting[sequence], group.waiting[sequence]
            self.running[sequence] = group.running[sequence] = None
        sequence.state = State.RUNNING

    def preempt(self, sequence: Sequence) -> None:
        with self._changing(sequence) as group:
            del self.running[sequence], group.running[sequence]
            self.waiting[sequence] = group.waiting[sequence] = None
            group.waiting.move_to_end(sequence, last=False)
        sequence.state = State.PREEMPTED

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting or sequence in self.running:
            with self._changing(sequence) as group:
                for each in (self.waiting, group.waiting, self.running, group.running):
                    each.pop(sequence, None)
        sequence.state = State.FINISHED

    @property
    def can_free_a_slot(self) -> bool:
        return bool(self._large)

    def candidates(self, refused: set[Group]) -> Iterator[Sequence]:
        """Waiting sequences in the order to try them. The caller adds to `refused` as it goes."""
        heap = self._ranks.copy()  # A sorted list is a heap.
        untried: dict[Group, Iterator[Sequence]] = {}
        while heap and self.waiting:
            if (overdue := self._overdue()) and self.group_of(overdue) not in refused:
                yield overdue
            group = heapq.heappop(heap)[-1]
            if group not in untried:
                untried[group] = iter(list(islice(group.waiting, self._slots)))
            if group not in refused and (sequence := next(untried[group], None)):
                if sequence in self.waiting:
                    yield sequence
                heapq.heappush(heap, self._rank(group))

    def slot_victim(self, taker: Group) -> Sequence | None:
        """The sequence that should give its slot to that request, if the shares are uneven."""
        victim = max(self._large.keys() - {taker}, key=_victim_order, default=None)
        if victim and _victim_order(victim)[:2] > (
            self._effective_priority(taker),
            len(taker.running) + 1,
        ):
            return next(reversed(victim.running))
        return None

    def page_victims(self, taker: Group, pages: int) -> Iterator[Sequence]:
        """For a request that cannot start: all but one sequence of each that holds over `pages`."""
        priority = self._effective_priority(taker)
        groups = [it for it in self._running_groups() if it.priority >= priority]
        return chain.from_iterable(
            list(group.running)[:0:-1]
            for group in sorted(groups, key=_victim_order, reverse=True)
            if sum(len(sequence.pages) for sequence in group.running) > pages
        )

    def growth_victim(self) -> Sequence:
        """The sequence to preempt when a running one finds no page. The oldest request goes on."""
        groups = sorted(self._running_groups(), key=lambda group: group.arrival)
        if len(groups) > 1 and len(groups[0].running) == 1:
            del groups[0]
        return next(reversed(max(groups, key=_victim_order).running))

    def _overdue(self) -> Sequence | None:
        """The sequence that has waited longest, if its turn has come."""
        return next(iter(self.waiting), None) if self._overtaken >= FAIR_TURN - 1 else None

    def _effective_priority(self, taker: Group) -> int:
        """Its priority. On its turn, a request is the equal of the most urgent that is running."""
        if (overdue := self._overdue()) and overdue in taker.waiting:
            return min(group.priority for group in (taker, *self._running_groups()))
        return taker.priority

    def _running_groups(self) -> set[Group]:
        return set(map(self.group_of, self.running))

    def _rank(self, group: Group) -> _Rank:
        return group.priority, len(group.running) // self._slot_quantum, group.arrival, group

    @contextmanager
    def _changing(self, sequence: Sequence) -> Iterator[Group]:
        """Keeps the indexes true while the block moves this sequence."""
        group = self.group_of(sequence)
        if group.waiting:
            del self._ranks[bisect.bisect_left(self._ranks, self._rank(group))]
        yield group
        if group.waiting:
            bisect.insort(self._ranks, self._rank(group))
        elif not group.running:
            del self._groups[_key(sequence)]
        if len(group.running) > self._slot_quantum:
            self._large[group] = None
        else:
            self._large.pop(group, None)


def _key(sequence: Sequence) -> tuple[str, int, int]:
    """A released client may send no request_id, but all sequences of a request have one seed."""
    request = sequence.request
    return request.request_id, request.sampling.seed, request.priority


def _victim_order(group: Group) -> tuple[int, int, int]:
    """The greatest has the least claim to what it holds."""
    return group.priority, len(group.running), group.arrival
