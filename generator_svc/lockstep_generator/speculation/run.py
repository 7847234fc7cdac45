"""A sequence's guesses in one step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lockstep_generator.scheduling.sequence import Chunk


class Guess(NamedTuple):
    """`token` and `lead` are None for a draft's guess that stays on the device."""

    token: int | None
    from_draft: bool
    lead: float | None = None


@dataclass(eq=False)
class Run:
    chunk: Chunk
    guesses: list[Guess] = field(default_factory=list)
    chance: float = 1.0  # That every guess so far is kept.
    # What lookup offered after each number of guesses, taken or not: (match length, token).
    offers: dict[int, tuple[int, int]] = field(default_factory=dict)

    @property
    def end(self) -> int:
        """The position of the next guess."""
        return self.chunk.end + len(self.guesses)
