"""One forward pass as plain arrays: what execution is told, and what it answers."""

from typing import NamedTuple

import numpy as np

from lockstep_generator.data.scores import Scores
from lockstep_generator.data.slots import Array


class Plan(NamedTuple):
    """It names no object of the host's, so it can be sent to another process as it is."""

    slots: Array  # [rows]. The rows of one slot are adjacent, at consecutive positions.
    positions: Array  # [rows]
    sampled: Array  # The rows whose logits choose a token.
    scored: Array  # The rows whose logits score the prompt token that follows them.
    alternatives: Array  # How many to list for each sampled row, then for each scored row.
    edits: Array  # [2, any]: indexes into the slot tables' words, and their new values.
    adapted: bool = False  # Whether any row has an adapter. If none has, no LoRA kernel runs.
    routed: bool = False  # Whether the outputs' experts are wanted.
    # From place to place, in order, before the pass.
    state_copies: tuple[tuple[int, int], ...] = ()


class Outputs(NamedTuple):
    """For each sampled row of a plan, then for each scored row."""

    scores: Scores
    next_ids: Array  # What followed the row in its slot, which is how a guess comes back.


def concat_ranges(starts: Array | int, counts: Array) -> Array:
    """Every `range(start, start + count)`, end to end."""
    offsets: Array = (starts + counts - counts.cumsum()).repeat(counts)
    offsets += np.arange(len(offsets))
    return offsets


def fill_in_order(budget: int, demands: Array) -> Array:
    """What each demand gets when they are met in order, until the budget is spent."""
    met: Array = np.maximum(np.minimum(budget + demands - demands.cumsum(), demands), 0)
    return met
