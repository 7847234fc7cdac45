"""Gives sequences their slots and pages, and takes them back."""

from itertools import takewhile

from lockstep_generator.data.slots import PAGE_SIZE, pages_for
from lockstep_generator.scheduling.fair_queue import FairQueue, Group
from lockstep_generator.scheduling.pages import PagePool
from lockstep_generator.scheduling.prefix_cache import Match, PrefixCache
from lockstep_generator.scheduling.retention import Retention
from lockstep_generator.scheduling.sequence import Sequence, State
from lockstep_generator.scheduling.slot_table import SlotTable

# A cached prompt takes none of the step's budget, but matching it and filling its slot take time.
# Past this, only short prompts start in a step.
_MATCHED_TOKENS_A_STEP = 2**16
_LARGE_SHARE = 4  # A request that holds over a quarter of the pages makes room for a new one.

_PagesInFlight = dict[bytes, int]  # The keys of pages being computed, each with its priority.


class Allocator:
    def __init__(
        self,
        table: SlotTable,
        pool: PagePool,
        cache: PrefixCache,
        queue: FairQueue,
        retention: Retention,
    ) -> None:
        self._table, self._pool, self._cache, self._queue = table, pool, cache, queue
        self._retention, self.preemptions = retention, 0

    def release(self, sequence: Sequence) -> None:
        if sequence.state is State.RUNNING:
            self._retention.release(sequence)
            self._table.vacate(sequence)
            self._pool.release(sequence.pages)
            sequence.pages = []

    def grow(self, sequence: Sequence, length: int) -> None:
        """Add pages up to that length, as far as there are any."""
        for _ in range(min(pages_for(length) - len(sequence.pages), self._pool.available)):
            self._table.add_page(sequence, self._pool.take())

    def trim(self, sequence: Sequence) -> None:
        """Give back the pages that held only rejected guesses."""
        needed = pages_for(len(sequence.ids))
        self._pool.release(sequence.pages[needed:])
        del sequence.pages[needed:]
        self._table.page_count[sequence.slot] = needed

    def grow_running(self) -> None:
        """Give every running sequence pages for its known tokens, preempting some if need be."""
        table = self._table
        short = table.in_use & (table.page_count * PAGE_SIZE < table.length)
        for sequence in table.sequences[short].tolist():
            while sequence.state is State.RUNNING and not self._pool.available:
                self._preempt(self._queue.growth_victim())
            if sequence.state is State.RUNNING:
                self.grow(sequence, len(sequence.ids))  # One page, at most.

    def requeue_running(self) -> None:
        """Take every slot and page back. Each request's sequences keep their order."""
        for sequence in reversed(list(self._queue.running)):
            self.release(sequence)
            self._queue.preempt(sequence)

    def admit(self, step_tokens: int) -> None:
        """Start waiting sequences, until each request has a step's worth of tokens to compute."""
        queue, table = self._queue, self._table
        if not (queue.waiting and (table.has_room or queue.can_free_a_slot)):
            return
        in_flight: _PagesInFlight = {}
        for sequence in table.sequences[table.in_use & (table.length > table.computed + 1)]:
            self._note_pages_in_flight(sequence, in_flight)
        refused: set[Group] = set()
        matched = 0
        for sequence in queue.candidates(refused):
            group = queue.group_of(sequence)
            if self._still_waits(sequence, in_flight):
                continue
            has_slot = table.has_room or queue.slot_victim(group)
            if not (has_slot or group.running):
                return  # No request that ranks after it has a better claim to a slot.
            too_long = matched > _MATCHED_TOKENS_A_STEP and len(sequence.ids) > step_tokens
            if not has_slot or too_long or self._has_enough(group, sequence, step_tokens):
                refused.add(group)
                continue
            matched += len(sequence.ids)
            match = self._cache.match(sequence)
            sequence.awaited_page = self._cache.next_needed(sequence, match)
            if _waits(sequence, in_flight):
                continue
            if self._start(sequence, group, match):
                self._note_pages_in_flight(sequence, in_flight)
            elif group.running:
                refused.add(group)
            else:
                return  # The pages that come free are kept for it.

    def _note_pages_in_flight(self, sequence: Sequence, in_flight: _PagesInFlight) -> None:
        priority, computed = sequence.request.priority, int(self._table.computed[sequence.slot])
        for key in self._cache.in_progress(sequence, computed):
            in_flight[key] = min(priority, in_flight.get(key, priority))

    def _still_waits(self, sequence: Sequence, in_flight: _PagesInFlight) -> bool:
        """It follows the other's progress from where it was, with no new match of its prefix."""
        if sequence.awaited_page is not None and not _waits(sequence, in_flight):
            sequence.awaited_page = self._cache.next_missing(sequence, sequence.awaited_page)
        return _waits(sequence, in_flight)

    def _has_enough(self, group: Group, sequence: Sequence, step_tokens: int) -> bool:
        """Whether a request that is running should not try to start this sequence too."""
        return bool(group.running) and (
            sequence.pages_needed > self._pool.available or self._backlog(group) >= step_tokens
        )

    def _backlog(self, group: Group) -> int:
        table = self._table
        own = table.in_use & (table.group == group.arrival)
        return int((table.length - table.computed)[own].sum())

    def _start(self, sequence: Sequence, group: Group, match: Match) -> bool:
        """False if there are too few pages for all of its known tokens."""
        if (victims := self._page_victims(sequence, group, match)) is None:
            return False
        for page in match.pages:
            self._pool.hold(page)
        for victim in victims:
            self._preempt(victim)
        if not self._table.has_room and (slot_victim := self._queue.slot_victim(group)):
            self._preempt(slot_victim)
        missing = pages_for(len(sequence.ids)) - len(match.pages)
        sequence.pages = match.pages + [self._pool.take() for _ in range(missing)]
        self._cache.take_scores(sequence, match)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(match.computed, sequence.prompt_length)
        sequence.awaited_page, sequence.pages_needed = None, 0
        self._queue.start(sequence)
        self._table.occupy(sequence, match.computed, group.arrival)
        self._retention.start(sequence, match.computed, match.cached)
        return True

    def _page_victims(
        self, sequence: Sequence, group: Group, match: Match
    ) -> list[Sequence] | None:
        """Whom to preempt so that the sequence fits, which is mostly nobody. None if it cannot."""
        shared = {page for page in match.pages if page.holders}
        sequence.pages_needed = pages_for(len(sequence.ids)) - len(shared)
        lacking = sequence.pages_needed - self._pool.available
        victims: list[Sequence] = []
        if lacking > 0 and not group.running:
            for victim in self._queue.page_victims(group, self._pool.size // _LARGE_SHARE):
                victims.append(victim)
                private = takewhile(
                    lambda it: it.holders == 1 and it not in shared, reversed(victim.pages)
                )
                lacking -= len(list(private))
                if lacking <= 0:
                    break
        return victims if lacking <= 0 else None

    def _preempt(self, sequence: Sequence) -> None:
        """Its full pages stay in the prefix cache for as long as nobody needs the space."""
        self.release(sequence)
        self._queue.preempt(sequence)
        self.preemptions += 1


def _waits(sequence: Sequence, in_flight: _PagesInFlight) -> bool:
    """Whether another, which runs at least as soon, is computing the page that it needs next."""
    if sequence.awaited_page is None:
        return False
    priority = sequence.request.priority
    return in_flight.get(sequence.key(sequence.awaited_page), priority + 1) <= priority
