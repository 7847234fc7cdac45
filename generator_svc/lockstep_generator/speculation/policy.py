"""Decides which guesses to make."""

from abc import ABC, abstractmethod

import numpy as np

from lockstep_generator.data.slots import Array
from lockstep_generator.scheduling.step import Accepted
from lockstep_generator.speculation.runs import Proposals, Runs


class Policy(ABC):
    """A `rate_` method gives each guess's chance of being kept, or 0 if it is not worth checking.

    `lag` is how many rows the draft must compute for a run's next guess; 0 if it cannot guess.
    """

    @abstractmethod
    def wants_draft(self, runs: Runs, which: Array, lag: Array) -> Array:
        """Which of these runs the draft's next pass should serve."""

    @abstractmethod
    def rate_lookup(self, runs: Runs, which: Array, lengths: Array, lag: Array) -> Array:
        """`lengths` is [runs, guesses]: the match's length before each guess, or 0 for none."""

    def wants_lookup(self, runs: Runs, which: Array, lag: Array) -> Array:
        """Which of these runs are worth a search."""
        return which

    def rate_drafted(self, runs: Runs, guesses: Proposals) -> Array:
        return np.ones(len(guesses.which))

    def rate_forced(self, runs: Runs, run: int) -> float:
        """The only token that the grammar allows."""
        return 1.0

    def begin(self, runs: Runs) -> None:  # noqa: B027
        """A step starts."""

    def timed_draft(self, runs: Runs, rows: int, seconds: float, waited: bool) -> None:  # noqa: B027
        """The draft made a pass or, if the host has not `waited` for it, began one."""

    def learn(self, runs: Runs, accepted: Accepted, seconds: float) -> None:  # noqa: B027
        """A step has ended, that long after the target's launch. The next may have begun."""


class FixedDepth(Policy):
    """Always so many guesses: the draft's where it can guess, else lookup's."""

    def __init__(self, depth: int) -> None:
        self._depth = depth

    def wants_draft(self, runs: Runs, which: Array, lag: Array) -> Array:
        wanting: Array = which[runs.depths(which) < self._depth]
        return wanting

    def wants_lookup(self, runs: Runs, which: Array, lag: Array) -> Array:
        wanting: Array = which[lag == 0]
        return wanting

    def rate_lookup(self, runs: Runs, which: Array, lengths: Array, lag: Array) -> Array:
        depths = runs.depths(which)[:, None] + np.arange(lengths.shape[1])
        chances: Array = 1.0 * ((lengths > 0) & (depths < self._depth))
        return chances
