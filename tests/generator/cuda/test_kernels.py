"""What the shared suites are too small to reach: every tile, every lane, many blocks of logits."""

import random
from dataclasses import replace

import pytest
import torch

from lockstep_generator.data.slots import PADDING, PAGE_SIZE
from lockstep_generator.kernels.interface import Rows
from tests.generator.kernels.test_reference import assert_near, gumbel, process
from tests.support import kernels as call
from tests.support.engines import random_ids, random_requests
from tests.support.kernels import assert_same_bits, randn

HALF = torch.float16


@pytest.mark.parametrize("inputs", [128, 1300], ids=["one part", "an uneven five"])
def test_every_tile_gives_the_same_bits(kernels, inputs):
    x, weight = randn(600, inputs).to(HALF), (randn(130, inputs, seed=1) / 32).to(HALF)
    onto = randn(600, 130, seed=2)  # Adding keeps float32, so no rounding hides a difference.
    whole = call.linear(kernels, x, weight, onto=onto)
    assert_near(whole, x.double() @ weight.double().T + onto, torch.float32)
    for count in (1, 16, 17, 33, 64, 65, 129, 257):
        rows = slice(7, 7 + count)
        assert_same_bits(call.linear(kernels, x[rows], weight, onto=onto[rows]), whole[rows])


@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize("start", [220, 4070, 4570])
def test_long_attention_is_the_same_with_its_lanes_apart_or_together(
    kernels, monkeypatch, start, window
):
    """70 rows are too many to spread. They cross a span, and the later ones a whole round."""
    monkeypatch.setattr(call, "MAX_LENGTH", 4640)
    attention = call.Attention(kernels, HALF, 4, 1, 32, slots=1, window=window)
    attention.rotary = torch.tensor([1.0, 0.0]).repeat_interleave(16).repeat(4640, 1)
    qkv = randn(start + 70, 6 * 32).to(HALF)
    q, k, v = qkv.view(-1, 6, 32).split([4, 1, 1], dim=1)
    at = torch.arange(max(0, start - (window or start)), start)  # The rest stays NaN.
    pages = attention.slots.pages[0].cpu()[at // PAGE_SIZE]
    for cached, values in ((attention.cache.keys, k), (attention.cache.values, v)):
        cached[pages, 0, at % PAGE_SIZE] = values[at, 0].to(kernels.device)

    (together,) = attention((0, start, qkv[start:]))
    seen = torch.ones(70, start + 70, dtype=torch.bool).tril(start)
    seen = seen.triu(start + 1 - window) if window else seen
    heads = (x.double().transpose(0, 1) for x in (q[start:], k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, seen, enable_gqa=True)
    torch.testing.assert_close(
        together.double(), expected.transpose(0, 1).flatten(1), atol=4e-4, rtol=2e-3
    )
    for first, count in ((0, 1), (23, 16), (69, 1)):
        (apart,) = attention((0, start + first, qkv[start + first :][:count]))
        assert_same_bits(apart, together[first : first + count])


def test_a_page_beyond_two_to_the_31_elements(kernels):
    pages = 2**31 // (PAGE_SIZE * 64) + 2
    if kernels.free_memory() < 10 * 2**30:
        pytest.skip("the cache takes 8 GiB of address space")
    qkv, attention = randn(20, 3 * 64), call.Attention(kernels, HALF, 1, 1, 64)
    (near,) = attention((0, 0, qkv))
    attention.cache = kernels.new_cache(pages, 1, 64, HALF)
    attention.slots.pages[0, :2] = call.integers(kernels, [pages - 1, pages - 2])
    assert_same_bits(attention((0, 0, qkv))[0], near)
    assert_same_bits(attention.cache.values[-1, 0].cpu(), qkv[:PAGE_SIZE, 128:].to(HALF))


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


def test_sampling_over_many_blocks_and_a_long_history(kernels, monkeypatch):
    size, rng = 17000, random.Random(3)
    monkeypatch.setattr(call, "MAX_LENGTH", 2600)
    # Room for three rows at a time.
    monkeypatch.setattr("lockstep_generator.kernels.cuda.backend._SCRATCH_FLOATS", 7 * size)
    requests = [
        replace(
            request,
            prompt_ids=random_ids(rng, 1100, size),
            resumed_ids=random_ids(rng, 1100, 900),
            processed_logprobs=True,
        )
        for request in random_requests(rng, 14, size)
    ]
    logits = 4 * randn(14, size)
    ids, _, left = call.sample(kernels, logits, requests)
    for row, request in enumerate(requests):
        z = process(logits[row], request)
        assert ids[row] == (z + gumbel(request, size) * bool(request.sampling.temperature)).argmax()
        assert_near(left[row], z, torch.float32)


def test_alternatives_that_share_a_column_or_tie(kernels):
    logits = -randn(2, 20000).abs() - 1
    logits[0, [5, 8197, 16389, 9]] = torch.tensor([2.0, 3.0, 2.0, 1.0])
    logits[1, [19999, 4, 700]] = torch.tensor([0.0, -0.0, 0.0])
    _, ranks, top_ids, top_logprobs = call.score(kernels, logits, [16389, 700], 100)
    expected, order = logits.double().log_softmax(1).sort(descending=True, stable=True)
    assert ranks.tolist() == [3, 2]
    assert torch.equal(top_ids.long(), order[:, :100])
    assert_near(top_logprobs, expected[:, :100], torch.float32)


def test_the_name_holds_what_changes_bits(kernels):
    import triton

    chip = "interpreter"
    if kernels.device.type == "cuda":
        chip = "sm{}{}".format(*torch.cuda.get_device_capability(kernels.device))
    assert chip in kernels.name
    assert triton.__version__ in kernels.name
