"""The small kernels beside padding rows, and the backend's name."""

import torch

from lockstep_generator.data.request import Request
from lockstep_generator.data.slots import PADDING
from lockstep_generator.kernels.interface import Rows
from tests.support import kernels as call
from tests.support.kernels import assert_same_bits, randn

HALF = torch.float16


def test_padding_leaves_the_slots_and_the_cache_alone(kernels):
    attention = call.Attention(kernels, HALF, 2, 1, 16)
    slots, padding = attention.slots, call.integers(kernels, [PADDING] * 3)
    rows, ids = Rows(padding, padding), call.integers(kernels, [7] * 3)
    state = [*slots, attention.cache.keys, attention.cache.values]
    before = [tensor.clone() for tensor in state]
    qkv, out = call.put(kernels, randn(3, 64), HALF), call.blank(kernels, 3, 32, HALF)
    kernels.attention(qkv, attention.rotary.to(kernels.device), attention.cache, slots, rows, out)
    logits = call.put(kernels, randn(3, 10), torch.float32)
    kernels.sample(logits, slots, rows, ids, torch.zeros(3, device=kernels.device))
    kernels.append(ids, slots, rows)
    for tensor, was in zip(state, before, strict=True):
        assert_same_bits(tensor, was)


def test_a_padding_pick_gives_zeros(kernels):
    x = randn(2, 50).to(HALF)
    expected = torch.stack([x[1], torch.zeros(50)]).float()
    assert_same_bits(call.pick(kernels, x, [1, PADDING]), expected)


def test_next_ids_reads_what_follows_each_row_and_what_append_wrote(kernels):
    slots = call.filled_slots(kernels, [Request((5, 6, 7)), Request((9, 8))], 10, length=3)
    places = [1, PADDING, 0, 0, 0], [0, PADDING, 0, 1, 2]
    rows, ids = (
        Rows(*(call.integers(kernels, it) for it in places)),
        call.integers(kernels, [3] * 6),
    )
    kernels.append(call.integers(kernels, [4]), slots, rows[4:])  # After the last position.
    kernels.next_ids(slots, rows, ids[:5])
    assert ids.tolist() == [8, 0, 6, 7, 4, 3]


def test_the_name_holds_what_changes_bits(kernels, on_gpu):
    import triton

    chip = "interpreter"
    if on_gpu:
        chip = "sm{}{}".format(*torch.cuda.get_device_capability(kernels.device))
    assert chip in kernels.name
    assert triton.__version__ in kernels.name
