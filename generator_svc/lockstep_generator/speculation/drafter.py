"""Guesses with a small model, which samples with the request's own settings and noise."""

import numpy as np

from lockstep_generator.data.plan import Plan, concat_ranges, fill_in_order
from lockstep_generator.data.slots import PAGE_SIZE, Array
from lockstep_generator.execution.executor import DraftExecutor
from lockstep_generator.scheduling.pages import PagePool
from lockstep_generator.scheduling.slot_table import SlotTable
from lockstep_generator.speculation.runs import ON_DEVICE, Proposals, Runs


class Drafter:
    """It computes a sequence's tokens only once it is asked to guess, so at rest it is free."""

    def __init__(
        self, executor: DraftExecutor, table: SlotTable, pool: PagePool, asynchronous: bool
    ) -> None:
        self._executor, self._table, self._pool = executor, table, pool
        self._asynchronous = asynchronous

    def skip_cached(self, slots: Array) -> None:
        """Move each past the pages that the draft has computed for another sequence."""
        if self._executor.is_recurrent:
            return  # Its state has no snapshots.
        table, cached = self._table, self._pool.has_draft
        computed, last = table.draft_computed[slots], table.length[slots] - 1
        hits = (computed < last) & cached[table.tables.pages[slots, computed // PAGE_SIZE]]
        for slot in slots[hits].tolist():
            first = table.draft_computed[slot] // PAGE_SIZE
            pages = table.tables.pages[slot, first : table.page_count[slot]]
            end = (first + np.logical_and.accumulate(cached[pages]).sum()) * PAGE_SIZE
            # The last token's logits are needed, so it is never skipped.
            table.draft_computed[slot] = min(end, table.length[slot] - 1)

    def lag(self, runs: Runs, which: Array) -> Array:
        """The rows that it must compute to give each run another guess; 0 past its context."""
        ends = runs.known[which] + runs.depths(which)
        rows = ends - self._table.draft_computed[runs.slots[which]]
        lag: Array = rows * (ends <= self._executor.max_length)
        return lag

    def guess(self, runs: Runs, which: Array) -> tuple[Proposals, int]:
        """One pass: a guess for each run that it catches up with, and how many rows it took."""
        table, slots, depths = self._table, runs.slots[which], runs.depths(which)
        ends = runs.known[which] + depths
        counts = self._schedule(slots, ends)
        reached = table.draft_computed[slots]
        done = (reached == ends).nonzero()[0]

        masked = done[runs.constrained[which[done]]]
        if len(masked):
            table.place_masks(slots[masked], ends[masked] - 1, np.ones_like(masked))
        rows = slots.repeat(counts), concat_ranges(reached - counts, counts)
        sampled = counts.cumsum()[done] - 1
        outputs = sampled, done[:0], done * 0
        self._executor.launch(Plan(*rows, *outputs, table.edits(), table.any_adapted(slots)))
        table.edits_arrived()
        sequences = table.sequences[slots[masked]]
        self._executor.sample([sequence.grammar.masks[-1] for sequence in sequences])

        # Reading guesses makes the host wait for a GPU, so only a grammar is reason enough.
        if self._asynchronous and not len(masked):
            tokens, margins = np.full(len(done), ON_DEVICE), np.full(len(done), np.nan)
        else:
            tokens, margins = self._executor.collect()
        return Proposals(which[done], depths[done], tokens, margins), len(rows[0])

    def _schedule(self, slots: Array, ends: Array) -> Array:
        """How many rows each slot gets in this pass. Those that lag by a page or more come last."""
        lag, room = ends - self._table.draft_computed[slots], self._executor.max_rows
        far = lag >= PAGE_SIZE
        counts = fill_in_order(room, lag * ~far)
        self._advance(slots, counts)
        if far.any():
            # One by one, so that each skips the pages that those before it compute in this pass:
            # a layer stores all keys and values before it reads any.
            for index in sorted(far.nonzero()[0].tolist(), key=lambda index: int(lag[index])):
                own = slice(index, index + 1)
                if (left := room - counts.sum()) == 0:
                    break
                self.skip_cached(slots[own])
                counts[index] = min(ends[index] - self._table.draft_computed[slots[index]], left)
                self._advance(slots[own], counts[own])
        return counts

    def _advance(self, slots: Array, counts: Array) -> None:
        table = self._table
        computed = table.draft_computed[slots] = table.draft_computed[slots] + counts
        marked = table.draft_pages[slots]
        filled = np.minimum(computed, table.length[slots]) // PAGE_SIZE - marked
        if filled.any():
            pages = table.tables.pages[slots.repeat(filled), concat_ranges(marked, filled)]
            self._pool.has_draft[pages] = True
            table.draft_pages[slots] = marked + filled
