"""Recurrent layers can go on only from a copy of their state, which a few page boundaries have.

A sequence leaves one at the last boundary of its prompt, which serves its other samples and the
next turn; where its cached pages ended, since that prefix has now come twice; and at intervals.
"""

from collections import OrderedDict

import numpy as np

from lockstep_generator.data.slots import PAGE_SIZE, Array
from lockstep_generator.scheduling.pages import Page
from lockstep_generator.scheduling.retention import Retention
from lockstep_generator.scheduling.sequence import Sequence
from lockstep_generator.scheduling.slot_table import SlotTable
from lockstep_generator.scheduling.step import Step

_SHORTEST_INTERVAL = 16 * PAGE_SIZE  # A snapshot ends a prefill's chunk.
_NEVER = 2**62


class Snapshots(Retention):
    def __init__(self, table: SlotTable, count: int, pages: int) -> None:
        slots = len(table.in_use)
        self._table, self._places = table, range(slots, slots + count)
        self._empty = list(reversed(self._places))
        self._by_key: OrderedDict[bytes, int] = OrderedDict()  # Least recently used first.
        # Half of them can span the whole cache.
        self._interval = max(_SHORTEST_INTERVAL, 2 * pages // max(count, 1) * PAGE_SIZE)
        self._next, self._shared = np.zeros((2, slots), np.int64)  # Positions.

    def resume_at(self, sequence: Sequence, pages: list[Page], cached: int) -> int:
        counts = range(cached // PAGE_SIZE, 0, -1)
        return next((it for it in counts if sequence.key(it - 1) in self._by_key), 0) * PAGE_SIZE

    def start(self, sequence: Sequence, computed: int, cached: int) -> None:
        if computed:
            self._by_key.move_to_end(key := _key_before(sequence, computed))
            self._table.state_copies.append((self._by_key[key], sequence.slot))
        self._shared[sequence.slot] = cached - cached % PAGE_SIZE
        self._aim(sequence)

    def awaited(self, computed: int, cached: int) -> int | None:
        return cached // PAGE_SIZE - 1 if cached - computed >= PAGE_SIZE else None

    def promised(self, sequence: Sequence) -> list[bytes]:
        shared = int(self._shared[sequence.slot])
        return (
            [_key_before(sequence, shared)] if self._table.computed[sequence.slot] < shared else []
        )

    def schedule(self, slots: Array, counts: Array) -> Array:
        fewer: Array = np.minimum(counts, self._next[slots] - self._table.computed[slots])
        return fewer

    def commit(self, step: Step, valid: Array) -> None:
        """A state serves any position from its step's last known token to its last kept guess."""
        reached = self._table.computed[step.slots] >= self._next[step.slots]
        for chunk in (valid & reached).nonzero()[0].tolist():
            sequence = step.sequences[chunk]
            key = _key_before(sequence, int(self._next[sequence.slot]))
            if key not in self._by_key:
                place = self._empty.pop() if self._empty else self._by_key.popitem(last=False)[1]
                self._by_key[key] = place
                self._table.state_copies.append((sequence.slot, place))
            self._by_key.move_to_end(key)
            self._aim(sequence)

    def recover(self) -> None:
        """Any state may be ahead of its sequence in some layers, and any copy may be lost."""
        self._by_key.clear()
        self._empty = list(reversed(self._places))
        self._table.state_copies.clear()
        self._table.computed[:] = self._table.draft_computed[:] = self._table.draft_pages[:] = 0

    def _aim(self, sequence: Sequence) -> None:
        slot, computed = sequence.slot, self._table.computed[sequence.slot]
        prompt = sequence.prompt_length
        if sequence.request.prompt_logprobs is not None:
            prompt -= prompt % PAGE_SIZE  # Only full pages keep scores, and the next needs a row.
        prompt = (prompt - 1) // PAGE_SIZE * PAGE_SIZE
        wanted = self._shared[slot], prompt, (computed // self._interval + 1) * self._interval
        self._next[slot] = min(it for it in wanted if it > computed) if self._places else _NEVER


def _key_before(sequence: Sequence, position: int) -> bytes:
    return sequence.key(position // PAGE_SIZE - 1)
