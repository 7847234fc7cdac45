"""Running estimates: how often guesses are kept, and how long a pass takes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep_generator.data.slots import Array

_KNEE = 6.0  # How sharply a pass goes from being bound by memory to being bound by arithmetic.
_LEARNING_RATE = 0.15


class AcceptanceRates:
    """A table of them. Each starts at a prior, and returns there as old evidence fades."""

    def __init__(self, *shape: int) -> None:
        self._kept, self._tried = np.zeros((2, *shape))

    def chance(self, index: Any, prior: Array | float, weight: float) -> Array:
        chance: Array = (self._kept[index] + prior * weight) / (self._tried[index] + weight)
        return chance

    def record(self, index: Any, kept: Array) -> None:
        np.add.at(self._kept, index, kept.astype(float))
        np.add.at(self._tried, index, 1.0)

    def fade(self, index: Any, factor: float) -> None:
        self._kept[index] *= factor
        self._tried[index] *= factor


@dataclass
class PassCost:
    """Seconds for a pass: a smooth maximum of reading the weights and computing the rows.

    With experts, each row reads those of its own that no other row has woken.
    """

    floor: float
    per_row: float
    sleeping: float = 0.0  # To read the experts that one row leaves alone.
    chosen_share: float = 0.0  # Of the experts, what one row takes.

    def __call__(self, rows: int) -> float:
        return float(self._seconds(rows))

    def of_next_rows(self, rows: int, count: int) -> Array:
        """What each of so many more rows adds to a pass that has `rows`."""
        seconds = self._seconds(np.arange(rows, rows + count + 1.0))
        added: Array = seconds[1:] - seconds[:-1]
        return added

    def record(self, rows: int, seconds: float) -> None:
        """Move each term by its share of the error. One stall moves them only a little."""
        expected = self(rows)
        error = min(max(math.log(max(seconds, 1e-9) / expected), -0.5), 0.5)
        reading = self._reading(rows)
        share, fixed = (reading / expected) ** _KNEE, self.floor / reading
        self.floor *= math.exp(_LEARNING_RATE * error * share * fixed)
        self.sleeping *= math.exp(_LEARNING_RATE * error * share * (1 - fixed))
        self.per_row *= math.exp(_LEARNING_RATE * error * (1 - share))

    def _seconds(self, rows: Any) -> Any:
        return (self._reading(rows) ** _KNEE + (self.per_row * rows) ** _KNEE) ** (1 / _KNEE)

    def _reading(self, rows: Any) -> Any:
        if not self.sleeping:
            return self.floor
        return self.floor + self.sleeping * (1 - (1 - self.chosen_share) ** np.maximum(rows - 1, 0))
