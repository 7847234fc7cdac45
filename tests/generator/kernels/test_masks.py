"""On every backend, a mask does what setting the other logits to -inf would."""

import numpy as np
import torch

from lockstep_generator.execution.seating import Seating
from lockstep_generator.kernels.interface import Rows
from lockstep_generator.limits import Limits
from tests.support import kernels as call


def test_each_row_of_a_bound_seat_has_its_own_mask(kernels):
    size, logits = 211, call.randn(5, 211)
    allowed = call.randn(5, 224, seed=1) > 1
    allowed[2] = True  # Its seat is free.
    masks = [np.packbits(row, bitorder="little").tobytes() for row in allowed.numpy()]
    seating = Seating(kernels.device, 3, Limits(size, (), 64, 1, 1), rows=4)
    seats = seating.seats
    seats.bound.copy_(torch.tensor([1, 0, 1]))
    seats.keep_processed.fill_(1)
    seating.bind([(2, 7, masks[3:]), (0, 40, masks[:2])])

    rows = Rows(call.integers(kernels, [0, 0, 1, 2, 2]), call.integers(kernels, [40, 41, 9, 7, 8]))
    left, ids = call.put(kernels, logits, torch.float32), call.integers(kernels, [0] * 5)
    kernels.sample(left, seats, rows, ids, torch.zeros(5, device=kernels.device))
    expected = logits.masked_fill(~allowed[:, :size], -torch.inf)
    assert torch.equal(left.cpu(), expected)
    assert ids.tolist() == expected.argmax(1).tolist()
