"""Sampling and scoring over vocabularies of many slices, which the shared suites do not have."""

import random
from dataclasses import replace

import pytest
import torch

from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.data.slots import PADDING
from lockstep_generator.kernels.interface import Rows
from tests.generator.kernels.test_reference import assert_near, gumbel, process
from tests.support import kernels as call
from tests.support.engines import random_ids, random_requests
from tests.support.kernels import assert_same_bits, randn

SLICE = 4096


@pytest.fixture
def size(on_gpu):
    """The last slice is not full, and their number is no power of two."""
    return 151936 if on_gpu else 2 * SLICE + 809


def sample(kernels, logits, requests, padded=(), allowed=None):
    """Ids, margins and the logits that are left. `allowed` is a mask for every row."""
    slots = call.filled_slots(kernels, requests, logits.shape[1], length=4400)
    last = [len(request.prompt_ids) + len(request.resumed_ids) - 1 for request in requests]
    if allowed is not None:
        bits = torch.nn.functional.pad(allowed, (0, -len(allowed) % 32)).view(-1, 32)
        slots.masks[0] = (bits.long() << torch.arange(32)).sum(1).int()
        slots.constrained.fill_(1)
        slots.mask_origin.copy_(-torch.tensor(last))
    own = [PADDING if row in padded else row for row in range(len(last))]
    rows = Rows(call.integers(kernels, own), call.integers(kernels, last))
    ids, margins = call.integers(kernels, [-7] * len(own)), torch.zeros(len(own)).to(kernels.device)
    logits = call.put(kernels, logits, torch.float32)
    kernels.sample(logits, slots, rows, ids, margins)
    return ids.cpu(), margins.cpu(), logits.cpu()


def asking(**settings):
    return Request((1,), Sampling(**{"seed": 1} | settings), processed_logprobs=True)


def assert_sampled(logits, request, token, margin, left):
    """Float32 cannot tell on which side of top-p a token is if it is within 1e-5 of it."""
    top_p = request.sampling.top_p
    fewest, most = (
        process(logits, replace(request, sampling=replace(request.sampling, top_p=p)))
        for p in ((top_p - 1e-5, top_p + 1e-5) if top_p < 1 else (1, 1))
    )
    kept = left.isfinite()
    assert kept[fewest.isfinite()].all()
    z = most.masked_fill(~kept, -torch.inf)
    assert_near(left, z, torch.float32)
    best = (z + gumbel(request, len(z)) if request.sampling.temperature else z).topk(2)
    assert token == best.indices[0]
    assert margin.item() == pytest.approx(float(best.values[0] - best.values[1]), abs=1e-3)


def test_every_setting_over_many_slices_and_a_long_history(kernels, unsettled, size):
    rng = random.Random(3)
    requests = [
        replace(
            request,
            prompt_ids=random_ids(rng, 2100, size),
            resumed_ids=random_ids(rng, 1100, size) * 2,
            min_tokens=request.min_tokens and 2300,
            processed_logprobs=True,
        )
        for request in random_requests(rng, 14, size)
    ]
    logits = 4 * randn(14, size)
    results = sample(kernels, logits, requests)
    for row in zip(logits, requests, *results, strict=True):
        assert_sampled(*row)
    for again in unsettled(lambda: sample(kernels, logits[3:], requests[3:])):
        for some, all_rows in zip(again, results, strict=True):
            assert_same_bits(some, all_rows[3:])


@pytest.mark.parametrize("deviation", [0.01, 1, 6], ids=["flat", "wide", "peaked"])
def test_cuts_deep_in_a_row(kernels, size, deviation):
    requests = [
        asking(top_p=0.95),
        asking(top_p=0.9995, temperature=0.7),
        asking(top_k=128, temperature=0.01),  # The most for which the groups' maxima give a bound.
        asking(top_k=129),
        asking(top_k=size - 1),
        asking(top_k=5000, top_p=0.6, min_p=1e-7),
    ]
    logits = deviation * randn(len(requests), size)
    for row in zip(logits, requests, *sample(kernels, logits, requests), strict=True):
        assert_sampled(*row)


def test_a_cut_parts_neighbouring_floats_and_keeps_ties(kernels, size):
    """Each token of the ladder is one bit below the last, across the bins of every pass."""
    ladder = -(torch.arange(-20, 20, dtype=torch.int32) + 0x40000000).view(torch.float32)
    ids = torch.randperm(size, generator=torch.Generator().manual_seed(0))[:42]
    logits = torch.full((size,), -50.0)
    logits[ids] = torch.cat([torch.zeros(1), ladder, ladder[29:30]])
    chances = torch.cat([torch.ones(1), ladder.exp(), ladder[29:30].exp()])
    top_p = float((chances[:12].sum() - chances[11] / 2) / chances.sum())
    requests = [*(asking(top_k=k) for k in (2, 21, 22, 31)), asking(top_p=top_p)]
    _, _, left = sample(kernels, logits.repeat(5, 1), requests)
    kept = [set(row.isfinite().nonzero().flatten().tolist()) for row in left]
    best = ids.tolist()
    assert kept == [{*best[:2]}, {*best[:21]}, {*best[:22]}, {*best[:31], best[41]}, {*best[:12]}]


def test_a_mask_may_leave_fewer_than_k_tokens_and_whole_slices_empty(kernels, size):
    allowed = torch.zeros(size, dtype=torch.bool)
    allowed[[SLICE, 2 * SLICE - 1, size - 1]] = True
    requests = [asking(temperature=0), asking(top_k=50), asking(top_k=500, top_p=0.7)]
    logits = randn(3, size)
    results = sample(kernels, logits, requests, allowed=allowed)
    for row in zip(logits.masked_fill(~allowed, -torch.inf), requests, *results, strict=True):
        assert_sampled(*row)


def test_a_tie_between_slices_goes_to_the_lowest_id(kernels, unsettled, size):
    logits = -randn(1, size).abs() - 1
    logits[0, [size - 1, SLICE + 5, 2 * SLICE]] = 1
    for ids, margins, _ in unsettled(lambda: sample(kernels, logits, [asking(temperature=0)])):
        assert (ids.item(), margins.item()) == (SLICE + 5, 0)


def test_rows_are_taken_in_batches_and_padding_is_left_alone(kernels, monkeypatch, size):
    requests = [asking(seed=row, top_p=0.8 if row % 2 else 1) for row in range(7)]
    logits = 3 * randn(7, size)
    expected = sample(kernels, logits, requests)
    scores = call.score(kernels, logits, range(7), 2)
    for untouched, was in zip(expected, (-7, 0, logits[[0, 4]]), strict=True):
        untouched[[0, 4]] = was

    monkeypatch.setattr(kernels, "_scratch", kernels._scratch[: 32 * size + 2**16])
    monkeypatch.setattr(kernels, "_arrivals", kernels._arrivals[:5])
    results = *sample(kernels, logits, requests, (0, 4)), *call.score(kernels, logits, range(7), 2)
    for actual, wanted in zip(results, (*expected, *scores), strict=True):
        assert_same_bits(actual, wanted)


def test_the_most_rows_of_the_largest_vocabulary(kernels, on_gpu):
    if not on_gpu:
        pytest.skip("too many programs for the interpreter")
    requests = [asking(seed=row, top_k=40 * (row % 2), top_p=0.9) for row in range(8)]
    logits, times = 3 * randn(8, 2**18), kernels.logit_rows // 8
    few = sample(kernels, logits, requests)
    for row in zip(logits[:2], requests, *few, strict=False):
        assert_sampled(*row)
    many = sample(kernels, logits.repeat(times, 1), requests * times)
    for actual, expected in zip(many, few, strict=True):
        assert_same_bits(actual, torch.cat([expected] * times))


def test_scores_over_many_slices(kernels, unsettled, size):
    logits = -randn(4, size).abs() - 1
    logits[0, [5, SLICE + 5, 2 * SLICE + 5, 9]] = torch.tensor([2.0, 3.0, 2.0, 1.0])
    logits[1, [size - 1, 4, SLICE]] = torch.tensor([0.0, -0.0, 0.0])
    logits[2, :SLICE], logits[2, SLICE + 50 :] = -torch.inf, -torch.inf
    logits[3, SLICE] = 40
    ids = [2 * SLICE + 5, SLICE, 7, SLICE]
    results = logprobs, ranks, top_ids, top_logprobs = call.score(kernels, logits, ids, 60)
    expected, order = logits.double().log_softmax(1).sort(descending=True, stable=True)
    assert ranks.tolist() == [3, 2, 58, 1]
    assert torch.equal(top_ids.long(), order[:, :60])
    assert_near(top_logprobs, expected[:, :60], torch.float32)
    assert_near(logprobs, expected[range(4), ranks - 1], torch.float32)
    rest = (logits[3].double() - 40).exp().sort().values[:-1].sum()
    assert logprobs[3].item() == pytest.approx(-rest.item(), rel=1e-4, abs=0)
    for again in unsettled(lambda: call.score(kernels, logits[1:], ids[1:], 60)):
        for some, all_rows in zip(again, results, strict=True):
            assert_same_bits(some, all_rows[1:])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_one_bad_slice_gives_a_valid_id_and_a_nan_logprob(kernels, size, bad):
    logits = randn(4, size)
    logits[:2, SLICE : 2 * SLICE], logits[2:, size - 1] = bad, bad
    requests = [asking(temperature=t, top_k=3, top_p=0.5) for t in (0, 1, 0, 1)]
    ids, _, left = sample(kernels, logits, requests)
    assert all(0 <= token < size for token in ids)
    for scored in (logits, left):
        assert call.score(kernels, scored, ids.tolist(), 2)[0].isnan().all()
