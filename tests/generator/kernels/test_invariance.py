"""On every backend, a row's bits depend on neither its neighbours nor the number of threads."""

import random

import pytest
import torch

from lockstep_generator.kernels.sources import Dense
from tests.support import kernels as call
from tests.support.engines import random_requests
from tests.support.kernels import assert_same_bits, randn


@pytest.mark.parametrize("kind", ["plain", "gated", "added", "biased", "gelu_gated", "logits"])
def test_linear(kernels_by_threads, dtype, kind):
    x, weight = randn(70, 1100), randn(150, 1100, seed=1).to(dtype) / 32
    onto = randn(70, 150, seed=2)

    def compute(kernels, rows):
        options = {
            "plain": {},
            "gated": {"gate": weight.flip(0)},
            "added": {"onto": onto[rows]},
            "biased": {"bias": randn(150, seed=3), "activation": "gelu"},
            "gelu_gated": {"gate": weight.flip(0), "activation": "gelu"},
            "logits": {"out_dtype": torch.float32},
        }
        return call.linear(kernels, x[rows], weight, **options[kind])

    whole = compute(kernels_by_threads[1], slice(None))
    # These differ from the rest only once the sums are done.
    counts = (
        (1, 13) if kind in ("biased", "gelu_gated", "logits") else (1, 2, 3, 4, 5, 6, 7, 13, 25, 65)
    )
    for count in counts:
        rows = slice(3, 3 + count)
        assert_same_bits(compute(kernels_by_threads[1 + count % 3], rows), whole[rows])


def test_pick(kernels_by_threads, dtype):
    x = randn(40, 333).to(dtype)
    for threads, picks in enumerate(([17], [39, 0, 5, 5], list(range(40))[::-1]), 1):
        assert_same_bits(call.pick(kernels_by_threads[threads], x, picks), x[picks].float())


def test_rms_norm(kernels_by_threads, dtype):
    x, weight = randn(40, 333), randn(333, seed=1)
    whole = call.rms_norm(kernels_by_threads[2], x, weight, dtype)
    assert_same_bits(call.rms_norm(kernels_by_threads[1], x[17:18], weight, dtype), whole[17:18])


def test_added_rms_norm(kernels_by_threads):
    x, weight, onto = randn(40, 333), randn(333, seed=1), randn(40, 333, seed=2)
    whole = call.added_rms_norm(kernels_by_threads[2], x, weight, onto)
    alone = call.added_rms_norm(kernels_by_threads[1], x[17:18], weight, onto[17:18])
    assert_same_bits(alone, whole[17:18])


def test_layer_norm(kernels_by_threads, dtype):
    x, rest = randn(40, 333), (randn(333, seed=1), randn(333, seed=2), dtype)
    whole = call.layer_norm(kernels_by_threads[2], x, *rest)
    assert_same_bits(call.layer_norm(kernels_by_threads[1], x[17:18], *rest), whole[17:18])


def test_embed_with_learned_positions(kernels_by_threads, dtype):
    table, extras = (randn(97, 50).to(dtype), tuple(range(20, 29))), (7.1, randn(9, 50, seed=1))
    whole = call.embed(kernels_by_threads[2], *table, range(9), *extras)
    assert_same_bits(call.embed(kernels_by_threads[1], *table, [6], *extras), whole[6:7])


def test_attention_with_head_norms(kernels_by_threads, dtype):
    qkv, options = randn(24, 10 * 22), {"window": 9, "normed": True}
    (whole,) = call.Attention(kernels_by_threads[1], dtype, 6, 2, 22, **options)((0, 0, qkv))
    attention = call.Attention(kernels_by_threads[3], dtype, 6, 2, 22, seed=1, **options)
    for span in (slice(0, 18), slice(18, 19), slice(19, 24)):
        _, out = attention((2, 0, qkv[-2:]), (1, span.start, qkv[span]))
        assert_same_bits(out, whole[span])


@pytest.mark.parametrize(
    ("shape", "window"),
    [((2, 2, 64), None), ((6, 2, 22), None), ((7, 1, 80), None), ((6, 2, 22), 37)],
    ids=str,
)
def test_attention_is_the_same_for_prefill_decode_and_verify(
    kernels_by_threads, dtype, shape, window
):
    heads, kv_heads, head_dim = shape
    qkvs = [randn(n, (heads + 2 * kv_heads) * head_dim, seed=n) for n in (150, 41, 67)]
    alone = [
        call.Attention(kernels_by_threads[1], dtype, *shape, window=window)((0, 0, qkv))[0]
        for qkv in qkvs
    ]

    rng, done = random.Random(0), [0, 0, 0]
    attention = call.Attention(kernels_by_threads[2], dtype, *shape, seed=1, window=window)
    while slots := [slot for slot in rng.sample(range(3), 3) if done[slot] < len(qkvs[slot])]:
        spans = [slice(done[slot], done[slot] + rng.choice([1, 1, 5, 9, 30])) for slot in slots]
        parts = [(slot, at.start, qkvs[slot][at]) for slot, at in zip(slots, spans, strict=True)]
        for slot, span, out in zip(slots, spans, attention(*parts), strict=True):
            assert_same_bits(out, alone[slot][span])
            done[slot] = span.stop


def test_attention_takes_nothing_from_a_later_position_even_if_it_is_nan(kernels, dtype):
    qkv = randn(21, 6 * 64)
    (clean,) = call.Attention(kernels, dtype, 2, 2, 64)((0, 0, qkv[:20]))
    qkv[20] = torch.nan
    (spoiled,) = call.Attention(kernels, dtype, 2, 2, 64)((0, 0, qkv))
    assert_same_bits(spoiled[:20], clean)


def test_a_nan_value_reaches_only_the_windows_that_hold_it(kernels, dtype):
    qkv = randn(30, 3 * 64)
    (clean,) = call.Attention(kernels, dtype, 1, 1, 64, window=9)((0, 0, qkv))
    qkv[5, -1] = torch.nan
    (spoiled,) = call.Attention(kernels, dtype, 1, 1, 64, window=9)((0, 0, qkv))
    assert spoiled[5:14, -1].isnan().all()
    for rows in (slice(0, 5), slice(14, 30)):
        assert_same_bits(spoiled[rows], clean[rows])


def test_sample(kernels_by_threads):
    requests, logits = random_requests(random.Random(0), 24), 3 * randn(24, 211)
    together = call.sample(kernels_by_threads[2], logits, requests)
    for row, request in enumerate(requests):
        alone = call.sample(kernels_by_threads[1], logits[row : row + 1], [request])
        for one, many in zip(alone, together, strict=True):
            assert_same_bits(one, many[row : row + 1])


def test_score(kernels_by_threads):
    logits, ids = 3 * randn(9, 1001), list(range(0, 900, 100))
    together = call.score(kernels_by_threads[2], logits, ids, 20)
    alone = call.score(kernels_by_threads[1], logits[4:5], ids[4:5], 3)
    for one, many in zip(alone, together, strict=True):
        assert_same_bits(one, many[4:5, :3] if one.ndim == 2 else many[4:5])


def test_a_replay_equals_the_calls_that_it_captured(kernels, dtype):
    weight = randn(90, 90).to(dtype)
    matrix, x = kernels.pack(Dense(weight)), call.put(kernels, torch.zeros(5, 90), dtype)
    middle, out = call.blank(kernels, 5, 90, dtype), call.blank(kernels, 5, 90, dtype)

    def twice():
        kernels.linear(x, matrix, middle)
        kernels.linear(middle, matrix, out)

    replay = kernels.capture(twice)
    for seed in range(3):
        x.copy_(randn(5, 90, seed=seed))
        replay()
        expected = call.linear(kernels, call.linear(kernels, x.cpu(), weight), weight)
        assert_same_bits(out.cpu().float(), expected)
