"""Running estimates: how often guesses are kept, and how long a pass takes."""

import math
from dataclasses import dataclass

_KNEE = 6.0  # How sharply a pass goes from being bound by memory to being bound by arithmetic.
_LEARNING_RATE = 0.15


@dataclass(slots=True)
class Odds:
    """A share of successes. It starts at a prior, and returns there as old evidence fades."""

    kept: float = 0.0
    tried: float = 0.0

    def chance(self, prior: float, weight: float) -> float:
        return (self.kept + prior * weight) / (self.tried + weight)

    def record(self, kept: bool) -> None:
        self.kept += kept
        self.tried += 1

    def fade(self, factor: float) -> None:
        self.kept *= factor
        self.tried *= factor


@dataclass
class PassCost:
    """Seconds for a pass: a smooth maximum of reading the weights and computing the rows."""

    floor: float
    per_row: float

    def __call__(self, rows: int) -> float:
        return math.pow(self.floor**_KNEE + (self.per_row * rows) ** _KNEE, 1 / _KNEE)

    def of_next_row(self, rows: int) -> float:
        return self(rows + 1) - self(rows)

    def record(self, rows: int, seconds: float) -> None:
        """Move each term by its share of the error. One stall moves them only a little."""
        expected = self(rows)
        error = min(max(math.log(max(seconds, 1e-9) / expected), -0.5), 0.5)
        share = (self.floor / expected) ** _KNEE
        self.floor *= math.exp(_LEARNING_RATE * error * share)
        self.per_row *= math.exp(_LEARNING_RATE * error * (1 - share))
