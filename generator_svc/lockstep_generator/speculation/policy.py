"""Decides which guesses to make."""

from abc import ABC, abstractmethod

from lockstep_generator.scheduling.sequence import Update
from lockstep_generator.speculation.run import Guess, Run


class Policy(ABC):
    """In each call, `rows` is how many the target's pass has so far."""

    @abstractmethod
    def wants_lookup(self, run: Run, match_length: int, rows: int, behind: int | None) -> bool:
        """Whether to take lookup's offer. `behind` is the draft's lag; None if it cannot guess."""

    @abstractmethod
    def wants_draft(self, behind: dict[Run, int], rows: int) -> list[Run]:
        """Which of these runs the draft's next pass should serve, given its lag in each."""

    def wants_checked(self, run: Run, guess: Guess, rows: int) -> bool:
        """Whether the target should check a guess that the draft has made."""
        return True

    def begin(self, runs: list[Run]) -> None:  # noqa: B027
        """A step starts."""

    def timed_draft(self, rows: int, seconds: float) -> None:  # noqa: B027
        """The draft made a pass."""

    def learn(self, outcomes: dict[Run, Update], rows: int, seconds: float) -> None:  # noqa: B027
        """The step ended; the target's pass took that long."""


class FixedDepth(Policy):
    """Always so many guesses: the draft's where it can guess, else lookup's."""

    def __init__(self, depth: int) -> None:
        self._depth = depth

    def wants_lookup(self, run: Run, match_length: int, rows: int, behind: int | None) -> bool:
        return behind is None and len(run.guesses) < self._depth

    def wants_draft(self, behind: dict[Run, int], rows: int) -> list[Run]:
        return [run for run in behind if len(run.guesses) < self._depth]
