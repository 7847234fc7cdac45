"""On every backend, a mask does what setting the other logits to -inf would."""

import numpy as np
import torch

from lockstep_generator.data.limits import Limits
from lockstep_generator.data.slots import SlotLayout
from lockstep_generator.execution.device_slots import DeviceSlots
from lockstep_generator.kernels.interface import Rows
from tests.support import kernels as call


def test_each_row_of_a_constrained_slot_has_its_own_mask(kernels):
    size, logits = 211, call.randn(5, 211)
    allowed = call.randn(5, 224, seed=1) > 1
    allowed[2] = True  # Its slot is free.
    masks = [np.packbits(row, bitorder="little").tobytes() for row in allowed.numpy()]
    device_slots = DeviceSlots(SlotLayout(3, Limits(size, (), 64, 1, 1), 4), kernels.device)
    slots = device_slots.tables
    slots.repetition_penalty.fill_(1)
    slots.constrained.copy_(torch.tensor([1, 0, 1]))
    slots.keep_processed.fill_(1)
    device_slots.set_masks(masks[3:] + masks[:2])
    slots.mask_origin.copy_(torch.tensor([2 - 40, 0, -7]))

    rows = Rows(call.integers(kernels, [0, 0, 1, 2, 2]), call.integers(kernels, [40, 41, 9, 7, 8]))
    left, ids = call.put(kernels, logits, torch.float32), call.integers(kernels, [0] * 5)
    kernels.sample(left, slots, rows, ids, torch.zeros(5, device=kernels.device))
    expected = logits.masked_fill(~allowed[:, :size], -torch.inf)
    assert torch.equal(left.cpu(), expected)
    assert ids.tolist() == expected.argmax(1).tolist()
