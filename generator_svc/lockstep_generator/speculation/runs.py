"""The guesses of one step. A run is one sequence's, and `which` is an array of runs' indexes."""

from typing import NamedTuple

import numpy as np

from lockstep.settings import MAX_GUESSES
from lockstep_generator.data.plan import concat_ranges
from lockstep_generator.data.slots import Array
from lockstep_generator.scheduling.slot_table import SlotTable
from lockstep_generator.scheduling.step import Accepted, Step

ON_DEVICE = -1  # In place of a draft's guess that the host has not read.


class Proposals(NamedTuple):
    """Guesses of one source, at most one for each run and depth, whether checked or not."""

    which: Array
    depths: Array
    tokens: Array
    evidence: Array  # Lookup's match length, or the draft's margin; NaN for one ON_DEVICE.

    @property
    def are_on_host(self) -> bool:
        return bool(len(self.tokens) and self.tokens[0] != ON_DEVICE)


class Verdicts(NamedTuple):
    """On the proposals whose position the step reached."""

    which: Array
    evidence: Array
    right: Array


class Runs:
    def __init__(self, step: Step, chunks: Array, table: SlotTable) -> None:
        self.step, self.chunks, self.slots = step, chunks, step.slots[chunks]
        self.admissions = table.admission[self.slots]
        self.known = step.ends[chunks]
        self.generated = self.known - table.tables.prompt_length[self.slots]
        self.remaining = table.max_length[self.slots] - self.known
        self.constrained = step.constrained[chunks]
        self.chance = np.ones(len(chunks))  # That every guess so far is kept.
        self.looked_up: list[Proposals] = []
        self.drafted: list[Proposals] = []  # One entry for each pass of the draft.
        self.draft_backlog = 0.0  # Seconds of the draft's passes that the host did not wait for.

    def __len__(self) -> int:
        return len(self.chunks)

    def depths(self, which: Array) -> Array:
        """How many guesses each has so far."""
        depths: Array = self.step.guesses[self.chunks[which]]
        return depths

    def verdicts(self, proposals: list[Proposals], accepted: Accepted) -> Verdicts:
        which, depths, tokens, evidence = map(np.concatenate, zip(*proposals, strict=True))
        # Of two proposals for one position, the later counts.
        _, latest = np.unique((which * (MAX_GUESSES + 1) + depths)[::-1], return_index=True)
        kept = len(which) - 1 - latest
        kept = kept[depths[kept] < accepted.counts[self.chunks[which[kept]]]]
        rows = (accepted.counts.cumsum() - accepted.counts)[self.chunks[which[kept]]] + depths[kept]
        right = np.where(
            tokens[kept] == ON_DEVICE,
            accepted.guessed[rows],
            accepted.scores.ids[rows] == tokens[kept],
        )
        return Verdicts(which[kept], evidence[kept], right)


def prefix_indexes(counts: Array) -> tuple[Array, Array]:
    """The row and column indexes of the first `counts[row]` entries of each row of a matrix."""
    return np.arange(len(counts)).repeat(counts), concat_ranges(0, counts)
