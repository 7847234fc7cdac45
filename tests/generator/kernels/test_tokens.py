"""On every backend, the kernels that move ids touch only their own rows' places."""

import pytest
import torch

from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.data.slots import PADDING
from lockstep_generator.kernels.interface import Rows
from tests.support import kernels as call
from tests.support.kernels import assert_same_bits

LENGTH = 32
SLOTS, POSITIONS = [2, 2, 0, 1], [0, 1, LENGTH - 1, 7]


@pytest.fixture
def slots(kernels):
    filled = call.filled_slots(kernels, [Request((0,))] * 3, 211, LENGTH)
    filled.tokens.copy_(100 * torch.arange(3)[:, None] + torch.arange(LENGTH + 1))
    return filled


@pytest.fixture
def rows(kernels):
    """With a padding row, where the backend has them."""
    padding = [PADDING] * bool(kernels.graph_sizes)
    return Rows(*(call.integers(kernels, each + padding) for each in (SLOTS, POSITIONS)))


def test_next_ids(kernels, slots, rows):
    ids, before = call.integers(kernels, [0] * len(rows)), slots.tokens.clone()
    kernels.next_ids(slots, rows, ids)
    assert ids[:4].tolist() == [201, 202, LENGTH, 108]
    assert torch.equal(slots.tokens, before)


def test_append(kernels, slots, rows):
    expected = slots.tokens.clone()
    expected[2, 1], expected[2, 2], expected[0, LENGTH], expected[1, 8] = 900, 901, 902, 903
    kernels.append(call.integers(kernels, range(900, 900 + len(rows))), slots, rows)
    assert torch.equal(slots.tokens, expected)


@pytest.mark.parametrize("position", [PADDING, 1])
def test_sample_leaves_a_padding_row_alone(kernels, position):
    request = Request((1, 2), Sampling(3, 0.7, top_k=5, top_p=0.9), processed_logprobs=True)
    values, slots = call.randn(3, 211), call.filled_slots(kernels, [request] * 2, 211)
    rows = Rows(call.integers(kernels, [0, PADDING, 1]), call.integers(kernels, [1, position, 1]))
    logits, ids = call.put(kernels, values, torch.float32), call.integers(kernels, [-7] * 3)
    margins = torch.full([3], -7.0, device=kernels.device)
    kernels.sample(logits, slots, rows, ids, margins)

    assert (ids[1].item(), margins[1].item()) == (-7, -7)
    assert_same_bits(logits[1].cpu(), values[1])
    unpadded = call.sample(kernels, values[::2], [request] * 2)
    for padded, expected in zip((ids, margins, logits), unpadded, strict=True):
        assert_same_bits(padded[::2].cpu(), expected)
