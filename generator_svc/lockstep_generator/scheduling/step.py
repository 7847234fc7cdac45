"""What one pass of the target computes, and what came of it."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from lockstep_generator.data.plan import Plan, concat_ranges
from lockstep_generator.data.scores import Scores
from lockstep_generator.data.slots import Array
from lockstep_generator.scheduling.sequence import Sequence
from lockstep_generator.scheduling.slot_table import SlotTable


@dataclass(slots=True)
class Step:
    """A chunk of each of some sequences: the known positions from start to end, then any guesses.

    Every array has an entry for each chunk.
    """

    sequences: list[Sequence]
    slots: Array
    starts: Array
    ends: Array
    guesses: Array
    does_sample: Array  # Whether it reaches the last known token, and another is to follow.
    constrained: Array  # Whether it samples under a grammar.
    alternatives: Array
    scoring: dict[int, range]  # By chunk: the positions whose logits score a prompt token.
    rows: int

    @classmethod
    def of(cls, table: SlotTable, slots: Array, counts: Array) -> Self:
        """The next so many known tokens of each slot."""
        sequences, starts = table.sequences[slots].tolist(), table.computed[slots]
        ends, scoring = starts + counts, {}
        samples = table.generates[slots] & (ends == table.length[slots])
        for chunk in table.is_scoring[slots].nonzero()[0].tolist():
            sequence = sequences[chunk]
            if rows := range(
                sequence.next_to_score - 1, min(ends[chunk], sequence.prompt_length - 1)
            ):
                scoring[chunk] = rows
        return cls(
            *(sequences, slots, starts, ends, np.zeros(len(slots), np.int64), samples),
            constrained=samples & (table.tables.constrained[slots] != 0),
            alternatives=table.alternatives[slots],
            scoring=scoring,
            rows=int(counts.sum()),
        )

    @property
    def is_decoding(self) -> Array:
        """Whether a chunk is its sequence's last known token alone. Only those take guesses."""
        decoding: Array = self.does_sample & (self.ends - self.starts == 1)
        return decoding

    @property
    def sample_counts(self) -> Array:
        """A chunk that samples does so after its last known token, and after each guess."""
        counts: Array = self.does_sample + self.guesses
        return counts

    def drop_guesses(self, chunk: int, count: int) -> None:
        self.guesses[chunk] -= count
        self.rows -= count

    def plan(self, table: SlotTable) -> Plan:
        counts, sampled = self.ends + self.guesses - self.starts, self.sample_counts
        row_ends = counts.cumsum()
        if len(masked := self.constrained.nonzero()[0]):
            table.place_masks(self.slots[masked], self.ends[masked] - 1, sampled[masked])
        scored, alternatives = [self.slots[:0]], [self.alternatives.repeat(sampled)]
        for chunk, positions in self.scoring.items():
            first = row_ends[chunk] - counts[chunk] + positions.start - self.starts[chunk]
            scored.append(np.arange(first, first + len(positions)))
            count = self.sequences[chunk].request.prompt_logprobs
            alternatives.append(np.full(len(positions), count))
        copies, table.state_copies = table.state_copies, []
        return Plan(
            slots=self.slots.repeat(counts),
            positions=concat_ranges(self.starts, counts),
            sampled=concat_ranges(row_ends - sampled, sampled),
            scored=np.concatenate(scored),
            alternatives=np.concatenate(alternatives),
            edits=table.edits(),
            adapted=table.any_adapted(self.slots),
            routed=bool(table.returns_experts[self.slots].any()),
            state_copies=tuple(copies),
        )

    def masks(self, table: SlotTable) -> list[bytes]:
        """For each sampled row under a grammar. Where that has failed, they allow nothing."""
        masks: list[bytes] = []
        for chunk in self.constrained.nonzero()[0].tolist():
            grammar, count = self.sequences[chunk].advanced_grammar(), 1 + self.guesses[chunk]
            masks += grammar.masks[:count] if grammar else [bytes(table.mask_bytes)] * count
        return masks


class Accepted(NamedTuple):
    """The tokens that a step adds, chunk after chunk."""

    counts: Array  # [chunks]
    scores: Scores  # [tokens]
    guessed: Array  # [tokens]: whether a guess had been this very token


class Commit(NamedTuple):
    """What became of each chunk. Nothing in it changes when later steps run."""

    step: Step
    accepted: Accepted
    live: Array  # False for a sequence that was cancelled while the step ran.
    failed: Array  # With the sequence's `error`.
    finished: Array
    unpublished: Array  # Whether it filled pages that have not been offered to the prefix cache.
    admissions: Array  # To tell whether its sequence has lost the slot since.
