"""How rows reach their experts. A row and one of its experts make a pair.

Routing is a function of one row, with no capacity limit. Pairs are sorted by expert only so that
each expert's weights are read once, and a row's results are added in the order of its choice.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

# All experts of a layer are one matrix, in which each is padded to a multiple of this many columns.
EXPERT_COLUMNS = 128
LOWEST_KEY = -1e38  # Of an expert that is chosen last, such as one whose logit is NaN.


@dataclass(frozen=True)
class Router:
    """Each row takes the `chosen` best experts. Of equals, the lowest comes first."""

    experts: int
    chosen: int
    normalized: bool = True  # Whether the chosen experts' weights are scaled to add up to one.
    sigmoid: bool = False  # In place of a softmax. The choice then goes by score plus bias.
    groups: int = 1  # A group's merit is the sum of its two best,
    chosen_groups: int = 1  # and only the experts of this many groups may be chosen.
    gain: float = 1.0

    def __post_init__(self) -> None:
        size, rest = divmod(self.experts, self.groups)
        if rest or self.chosen_groups > self.groups or (self.groups > 1 and size < 2):
            raise ValueError(f"its {self.experts} experts do not form {self.groups} equal groups")
        if not 0 < self.chosen <= (most := size * self.chosen_groups):
            raise ValueError(f"it routes each token to {self.chosen} of {most} experts")

    @property
    def group_words(self) -> int:
        return 2 * self.experts + 2


class Routing(NamedTuple):
    """What `Kernels.route` writes. All are int32 but the weights."""

    experts: Tensor  # [rows, chosen], best first
    weights: Tensor  # float32 [rows, chosen]
    places: Tensor  # [rows × chosen]: where each pair lies once they are sorted
    sources: Tensor  # [rows × chosen]: the row of each sorted pair
    groups: Tensor  # [group_words]: each expert's first sorted pair, their end, then the backend's

    @property
    def expert_count(self) -> int:
        return len(self.groups) // 2 - 1


def padded_outputs(outputs: int, gated: bool) -> int:
    """Of one expert, within the matrix of them all."""
    return outputs + -outputs % (EXPERT_COLUMNS // (1 + gated))
