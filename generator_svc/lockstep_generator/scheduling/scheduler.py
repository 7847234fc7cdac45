"""Continuous batching with chunked prefill: schedules each step, and commits what it computed.

A GPU is idle while this runs, so it works on arrays. Its only loops are over the few sequences that
start, end, are being scored or cross a page.
"""

from collections.abc import Callable

import numpy as np

from lockstep.errors import LockstepError
from lockstep_generator.data.plan import Outputs, concat_ranges, fill_in_order
from lockstep_generator.data.scores import Scores
from lockstep_generator.data.slots import (
    MOST_RECURRENT_GUESSES,
    PAGE_SIZE,
    Array,
    SlotLayout,
    pages_for,
)
from lockstep_generator.scheduling.allocator import Allocator
from lockstep_generator.scheduling.fair_queue import FAIR_TURN, FairQueue
from lockstep_generator.scheduling.pages import PagePool
from lockstep_generator.scheduling.prefix_cache import PrefixCache
from lockstep_generator.scheduling.retention import Retention
from lockstep_generator.scheduling.sequence import Sequence, State
from lockstep_generator.scheduling.slot_table import SlotTable
from lockstep_generator.scheduling.step import Accepted, Commit, Step
from lockstep_generator.scheduling.token_budget import share_tokens

_NOT_FINITE = "The model's logits are not finite."


class Scheduler:
    def __init__(
        self,
        layout: SlotLayout,
        pages: int,
        step_tokens: int,
        prefix_cache: bool,
        retention: Callable[[SlotTable], Retention] = lambda _: Retention(),
        is_recurrent: bool = False,
    ) -> None:
        """`is_recurrent` says whether the target or the draft has recurrent layers."""
        self.table, self.pool = SlotTable(layout), PagePool(pages)
        self.retention, self._is_recurrent = retention(self.table), is_recurrent
        self._queue = FairQueue(layout.count)
        self._cache = PrefixCache(self.pool, prefix_cache, self.retention)
        self.running, self.waiting = self._queue.running, self._queue.waiting
        self._allocator = Allocator(self.table, self.pool, self._cache, self._queue, self.retention)
        self.step_tokens = step_tokens
        self._full_steps = 0

    @property
    def preemptions(self) -> int:
        return self._allocator.preemptions

    def add(self, sequence: Sequence) -> None:
        self._queue.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, wherever it is, if anywhere. It may be in a step that is running."""
        self._allocator.release(sequence)
        self._queue.remove(sequence)

    def discard_kv_cache(self) -> None:
        """Every sequence waits again, to be computed from its start. No step may be running."""
        self._allocator.requeue_running()
        self.pool.forget_cached()

    def schedule(self) -> Step:
        """The known tokens to compute next. The last step must have been committed."""
        self._allocator.grow_running()
        self._allocator.admit(self.step_tokens)
        table = self.table
        slots = table.in_use.nonzero()[0]
        if self._is_recurrent:
            table.write_known(slots)
        counts = self.retention.schedule(slots, table.length[slots] - table.computed[slots])
        if counts.sum() > self.step_tokens:
            self._full_steps += 1
            by_priority = self._full_steps % FAIR_TURN != 0
            counts = share_tokens(table, slots, counts, self.step_tokens, by_priority)
            slots, counts = slots[counts > 0], counts[counts > 0]
        return Step.of(table, slots, counts)

    def schedule_alone(self, sequence: Sequence, end: int) -> Step | None:
        """The next step of one sequence towards that position, if it is running and not there."""
        slots = np.array([sequence.slot])
        counts = np.minimum(end - self.table.computed[slots], self.step_tokens)
        if sequence.state is not State.RUNNING or counts[0] <= 0:
            return None
        return Step.of(self.table, slots, self.retention.schedule(slots, counts))

    def room_for_guesses(self, step: Step, chunks: Array) -> Array:
        """How many more each chunk could take if no other took any.

        Guesses get only the step's tokens and the pages that known tokens have left.
        """
        slots = step.slots[chunks]
        reach = (self.table.page_count[slots] + self.pool.available) * PAGE_SIZE
        # A sequence's final token is the bonus token of the guess before it.
        reach = np.minimum(reach, self.table.max_length[slots] - 1)
        if self._is_recurrent:
            reach = np.minimum(reach, step.ends[chunks] + MOST_RECURRENT_GUESSES)
        room = reach - step.ends[chunks] - step.guesses[chunks]
        fitting: Array = np.minimum(room, self.step_tokens - step.rows)
        return fitting

    def add_guesses(self, step: Step, chunks: Array, wanted: Array) -> Array:
        """Lengthen chunks by guesses that each has room for. Together they may get fewer."""
        slots, ends = step.slots[chunks], step.ends[chunks] + step.guesses[chunks]
        counts = fill_in_order(self.step_tokens - step.rows, wanted)
        lengths = ends + counts
        if len(short := (self.table.page_count[slots] * PAGE_SIZE < lengths).nonzero()[0]):
            for chunk, length in zip(chunks[short].tolist(), lengths[short].tolist(), strict=True):
                self._allocator.grow(step.sequences[chunk], length)
            counts = np.minimum(counts, self.table.page_count[slots] * PAGE_SIZE - ends)
        step.guesses[chunks] += counts
        step.rows += int(counts.sum())
        return counts

    def commit(self, step: Step, outputs: Outputs, accepted: Accepted) -> Commit:
        """Only what the next step depends on. The engine makes the updates from the result."""
        table, slots, counts = self.table, step.slots, accepted.counts
        live = table.in_use[slots]
        self._add_scores(step, outputs)
        failed = _failures(step, accepted)

        ids, start = accepted.scores.ids, 0
        table.write_tokens(slots.repeat(counts), concat_ranges(step.ends, counts), ids)
        listed = ids.tolist()
        for sequence, end in zip(step.sequences, counts.cumsum().tolist(), strict=True):
            sequence.ids += listed[start:end]
            start = end
        length = table.length[slots] + counts
        computed = step.ends + counts - step.does_sample  # The last sample has not been computed.
        table.length[slots], table.computed[slots] = length, computed
        table.draft_computed[slots] = np.minimum(table.draft_computed[slots], computed)

        stopped = table.is_stop[slots, table.tables.tokens[slots, length - 1]]
        finished = step.does_sample & (stopped | (length == table.max_length[slots]))
        finished |= computed == length  # It only scores its prompt, and is through with that.
        # Another sequence may be waiting for a prompt's pages. Those of an answer can be put off.
        filled = live & ~failed & (computed // PAGE_SIZE > step.starts // PAGE_SIZE)
        deferred = filled & ~finished & step.is_decoding
        commit = Commit(step, accepted, live, failed, finished, deferred, table.admission[slots])
        self._publish(commit, filled & ~deferred)
        self.retention.commit(step, live & ~failed)
        for chunk in (live & (finished | failed)).nonzero()[0].tolist():
            self.remove(step.sequences[chunk])
        spare = table.in_use[slots] & (table.page_count[slots] > pages_for(length))
        for chunk in spare.nonzero()[0].tolist():
            self._allocator.trim(step.sequences[chunk])
        return commit

    def cache_decoded_pages(self, commit: Commit) -> None:
        """Offer the pages that a step filled by decoding. The next step may be running."""
        table, slots = self.table, commit.step.slots
        still_there = table.in_use[slots] & (table.admission[slots] == commit.admissions)
        self._publish(commit, commit.unpublished & still_there)

    def _publish(self, commit: Commit, chunks: Array) -> None:
        step = commit.step
        for chunk in chunks.nonzero()[0].tolist():
            span = int(step.starts[chunk]), int(self.table.computed[step.slots[chunk]])
            self._cache.publish(step.sequences[chunk], *span)

    def _add_scores(self, step: Step, outputs: Outputs) -> None:
        end = len(outputs.scores) - sum(map(len, step.scoring.values()))
        for chunk, positions in step.scoring.items():
            sequence, start, end = step.sequences[chunk], end, end + len(positions)
            scores = Scores.join([outputs.scores[start:end].as_asked(sequence.request)])
            if np.isnan(scores.logprobs).any():
                sequence.error = LockstepError(_NOT_FINITE)
            sequence.next_to_score += len(scores)
            sequence.unsent_scores.append(scores)
            self._cache.keep_scores(sequence, scores)
            self.table.is_scoring[sequence.slot] = sequence.next_to_score < sequence.prompt_length


def _failures(step: Step, accepted: Accepted) -> Array:
    """Which chunks' sequences end with an error: from their grammar, scores or samples."""
    suspects = [*step.constrained.nonzero()[0].tolist(), *step.scoring]
    if len(broken := np.isnan(accepted.scores.logprobs).nonzero()[0]):
        for chunk in accepted.counts.cumsum().searchsorted(broken, side="right").tolist():
            sequence = step.sequences[chunk]
            sequence.error = sequence.error or LockstepError(_NOT_FINITE)
            suspects.append(chunk)
    failed = np.zeros(len(step.slots), bool)
    for chunk in suspects:
        failed[chunk] = step.sequences[chunk].error is not None
    return failed
