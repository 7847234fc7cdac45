"""One batch for one kernel, and the comparisons that it must pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lockstep_generator.kernels.interface import Kernels

FEW = 3  # The rows of a small batch.


@dataclass(frozen=True)
class Trial:
    run: Callable[[slice], None]  # Calls the kernel on these rows of the batch.
    written: list[Tensor]  # All that it writes, each with a row for each row of the batch.
    expected: list[Tensor]  # What torch gives for the last rows of the first few of those.
    # The sizes of smaller batches, whose rows must get the bits that they get in the whole one.
    suffixes: tuple[int, ...] = (1,)
    prefixes: tuple[int, ...] = ()  # These run first, while a cache holds no later row.
    padding: int = 0  # How many of the last rows are PADDING, and must stay as they are.
    tolerance: float | None = None  # In place of the one that suits the model's dtype.
    # Which rows have no adapter, and the result of a kernel that knows of none.
    base_rows: tuple[Tensor, Tensor] | None = None


def fault_in(trial: Trial, kernels: Kernels, tolerance: float) -> str | None:
    """What is wrong, as the end of a sentence."""
    before = [tensor.clone() for tensor in trial.written]

    def results(run: Callable[[], None]) -> list[Tensor]:
        for tensor, content in zip(trial.written, before, strict=True):
            tensor.copy_(content)
        run()
        return [tensor.cpu().clone() for tensor in trial.written]

    def batch(rows: slice) -> tuple[slice, list[Tensor]]:
        return rows, results(partial(trial.run, rows))

    parts = [batch(slice(size)) for size in trial.prefixes]
    _, whole = batch(slice(None))
    parts += [batch(slice(-size, None)) for size in trial.suffixes]

    for actual, expected in zip(whole, trial.expected, strict=False):
        margin = (trial.tolerance or tolerance) * actual.is_floating_point()
        if not torch.allclose(actual[-len(expected) :].double(), expected.double(), margin, margin):
            return "it disagrees with torch"
    if trial.padding and _differ(whole, before, slice(-trial.padding, None)):
        return "it writes to a padding row"
    if trial.base_rows and _differ(whole, [trial.base_rows[1]], trial.base_rows[0]):
        return "it changes the bits of a row that has no adapter"
    for rows, part in parts:
        if _differ(whole, part, rows):
            sizes = f"{len(whole[0][rows])} and {len(whole[0])}"
            return f"its bits differ between batches of {sizes} rows"
    rows = slice(-FEW, None)
    if _differ(whole, results(kernels.capture(partial(trial.run, rows))), rows):
        return "its bits differ under a graph"
    return None


def _differ(left: list[Tensor], right: list[Tensor], rows: slice | Tensor) -> bool:
    pairs = zip(left, right, strict=True)
    return not all(torch.equal(_bits(a[rows]), _bits(b[rows])) for a, b in pairs)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.cpu().contiguous().view(torch.uint8)
