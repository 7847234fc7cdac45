"""Sliding layers keep their keys and values in a smaller cache, and only within the window.

A page has a place there while it lies in a running sequence's window. Then the place stays with it
until it is needed, so that the prefix cache can go on from there.
"""

from collections import OrderedDict

import numpy as np

from lockstep_generator.data.slots import PAGE_SIZE, Array, Pages, pages_for
from lockstep_generator.scheduling.pages import Page
from lockstep_generator.scheduling.retention import Retention
from lockstep_generator.scheduling.sequence import Sequence
from lockstep_generator.scheduling.slot_table import SlotTable
from lockstep_generator.scheduling.step import Step


def most_window_pages(window: int, slots: int, step_tokens: int) -> int:
    """What running sequences can hold at once. With so many places, none ever waits for one."""
    return slots * (pages_for(window) + 2) + pages_for(step_tokens)


class Windows(Retention):
    def __init__(self, table: SlotTable, window: int, places: int) -> None:
        self._table, self._window = table, window
        self._empty = list(reversed(range(places)))
        self._idle: OrderedDict[Page, None] = OrderedDict()  # Filled and unheld, oldest first.
        # Each slot holds the places of its pages from the first up to the end.
        self._first, self._end = np.zeros((2, len(table.in_use)), np.int64)

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def resume_at(self, sequence: Sequence, pages: list[Page], cached: int) -> int:
        position, index = cached, pages_for(cached) - 1
        while index >= self._first_seen(position):
            if not pages[index].window_filled:
                position = index * PAGE_SIZE
            index -= 1
        return position

    def start(self, sequence: Sequence, computed: int, cached: int) -> None:
        self._first[sequence.slot] = self._end[sequence.slot] = self._first_seen(computed)
        self._hold(sequence, pages_for(computed))

    def prepare(self, step: Step) -> None:
        ends = pages_for(step.ends + step.guesses)
        for chunk in (ends > self._end[step.slots]).nonzero()[0].tolist():
            self._hold(step.sequences[chunk], int(ends[chunk]))

    def commit(self, step: Step, valid: Array) -> None:
        slots, computed = step.slots, self._table.computed[step.slots]
        filling, filled = step.starts // PAGE_SIZE, computed // PAGE_SIZE
        first, end = self._first_seen(computed), pages_for(computed)
        changed = (filled > filling) | (first > self._first[slots]) | (end < self._end[slots])
        for chunk in (valid & changed).nonzero()[0].tolist():
            sequence = step.sequences[chunk]
            for page in sequence.pages[filling[chunk] : filled[chunk]]:
                page.window_filled = True
            self._keep(sequence, int(first[chunk]), int(end[chunk]))

    def release(self, sequence: Sequence) -> None:
        end = int(self._end[sequence.slot])
        self._keep(sequence, end, end)

    def _first_seen(self, position: Pages) -> Pages:
        """The first page that a row at this position reads."""
        earliest = position - self._window + 1
        first: Pages = earliest * (earliest > 0) // PAGE_SIZE
        return first

    def _hold(self, sequence: Sequence, end: int) -> None:
        slot = sequence.slot
        start, self._end[slot] = int(self._end[slot]), end
        pages = sequence.pages[start:end]
        for page in pages:
            page.window_holders += 1
            self._idle.pop(page, None)
        for page in pages:
            if page.window_place is None:
                page.window_place = self._take()
        self._table.write_window_pages(slot, start, [page.window_place for page in pages])

    def _take(self) -> int:
        if not self._empty:
            self._vacate(self._idle.popitem(last=False)[0])
        return self._empty.pop()

    def _keep(self, sequence: Sequence, first: int, end: int) -> None:
        slot, pages = sequence.slot, sequence.pages
        for page in pages[self._first[slot] : first] + pages[end : self._end[slot]]:
            page.window_holders -= 1
            if page.window_holders == 0 and page.window_filled:
                self._idle[page] = None
            elif page.window_holders == 0:
                self._vacate(page)
        self._first[slot], self._end[slot] = first, end

    def _vacate(self, page: Page) -> None:
        assert page.window_place is not None
        self._empty.append(page.window_place)
        page.window_place, page.window_filled = None, False
