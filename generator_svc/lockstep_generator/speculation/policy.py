"""Decides which guesses to make."""

from abc import ABC, abstractmethod

from lockstep_generator.scheduling.sequence import Update
from lockstep_generator.speculation.run import Guess, Run


class Policy(ABC):
    """A `rate_` method gives a guess's chance of being kept, or 0 if it is not worth checking.

    In each call, `rows` is how many the target's pass has so far.
    """

    @abstractmethod
    def wants_draft(self, behind: dict[Run, int], rows: int) -> list[Run]:
        """Which of these runs the draft's next pass should serve, given its lag in each."""

    @abstractmethod
    def rate_lookup(self, run: Run, match_length: int, rows: int, behind: int | None) -> float:
        """Lookup's offer. `behind` is the draft's lag; None if it cannot guess."""

    def rate_drafted(self, run: Run, guess: Guess, rows: int) -> float:
        """A guess that the draft has made."""
        return 1.0

    def rate_forced(self, run: Run, rows: int) -> float:
        """The only token that the grammar allows."""
        return 1.0

    def begin(self, runs: list[Run]) -> None:  # noqa: B027
        """A step starts."""

    def timed_draft(self, rows: int, seconds: float, waited: bool) -> None:  # noqa: B027
        """The draft made a pass or, if the host has not `waited` for it, began one."""

    def learn(self, outcomes: dict[Run, Update], rows: int, seconds: float) -> None:  # noqa: B027
        """The step ended; the wait for the target's pass took that long."""


class FixedDepth(Policy):
    """Always so many guesses: the draft's where it can guess, else lookup's."""

    def __init__(self, depth: int) -> None:
        self._depth = depth

    def wants_draft(self, behind: dict[Run, int], rows: int) -> list[Run]:
        return [run for run in behind if len(run.guesses) < self._depth]

    def rate_lookup(self, run: Run, match_length: int, rows: int, behind: int | None) -> float:
        return float(behind is None and len(run.guesses) < self._depth)
