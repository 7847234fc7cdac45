"""On every backend, each kernel agrees with plain torch in float64."""

import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import gelu, scaled_dot_product_attention, silu

from lockstep_generator.data import noise
from lockstep_generator.data.request import Request, Sampling
from tests.support import kernels as call
from tests.support.engines import random_ids, random_requests
from tests.support.kernels import randn


def assert_near(actual, expected, *held_as):
    """To within the precision of the coarsest of the types that the values passed through."""
    tolerance = max(2e-5, *(4 * torch.finfo(dtype).eps for dtype in held_as))
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


def activations(kernels, dtype):
    return kernels.new_activations(1, 1, dtype).dtype


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 64), (97, 301)])
def test_linear(kernels, dtype, outputs, inputs):
    held = activations(kernels, dtype)
    x, onto = randn(8, inputs).to(held), randn(8, outputs, seed=3)
    weight, gate = ((randn(outputs, inputs, seed=s) / inputs**0.5).to(dtype) for s in (1, 2))
    product, gates = (x.double() @ matrix.double().T for matrix in (weight, gate))
    assert_near(call.linear(kernels, x, weight), product, held)
    assert_near(call.linear(kernels, x, weight, onto=onto), product + onto, held)
    assert_near(call.linear(kernels, x, weight, gate=gate), product * silu(gates), held)
    assert_near(call.linear(kernels, x, weight, outputs=1), product[:, :1], held)
    assert_near(call.linear(kernels, x, weight, out_dtype=torch.float32), product, torch.float32)


def test_linear_with_a_bias_or_gelu(kernels, dtype):
    held = activations(kernels, dtype)
    x, onto, bias = (3 * randn(8, 301)).to(held), randn(8, 97, seed=3), randn(97, seed=4)
    bias[:2] = torch.tensor([-200.0, 200.0])  # Where GELU's exponential leaves float32's range.
    weight, gate = ((randn(97, 301, seed=s) / 301**0.5).to(dtype) for s in (1, 2))
    product, gates = (x.double() @ matrix.double().T for matrix in (weight, gate))
    for options, expected in (
        ({"bias": bias}, product + bias),
        ({"bias": bias, "onto": onto}, product + bias + onto),
        ({"bias": bias, "activation": "silu"}, silu(product + bias)),
        ({"bias": bias, "activation": "gelu"}, gelu(product + bias, approximate="tanh")),
        ({"gate": gate, "activation": "gelu"}, product * gelu(gates, approximate="tanh")),
    ):
        assert_near(call.linear(kernels, x, weight, **options), expected, held)


def test_embed(kernels, dtype):
    weight, ids = randn(97, 50).to(dtype), (0, 31, 32, 96, 97, 5000)
    expected, learned = torch.cat([weight[list(ids[:4])].float(), torch.zeros(2, 50)]), randn(6, 50)
    assert torch.equal(call.embed(kernels, weight, ids, range(6)), expected)
    out = call.embed(kernels, weight, ids, range(2, 6), 7.1, learned)
    assert_near(out[:2], (expected.double() * 7.1 + learned)[2:4], torch.float32)
    assert not out[2:].view(torch.int32).any()  # Another rank's table may have these ids.


def test_added_rms_norm(kernels):
    x, weight, onto = 50 * randn(5, 333), randn(333, seed=1), randn(5, 333, seed=2)
    expected = onto + torch.rms_norm(x.double(), (333,), weight.double(), 1e-5)
    assert_near(call.added_rms_norm(kernels, x, weight, onto), expected, torch.float32)


def test_layer_norm(kernels, dtype):
    x, weight, bias = randn(5, 333) + 20, randn(333, seed=1), randn(333, seed=2)
    expected = torch.layer_norm(x.double(), (333,), weight.double(), bias.double(), 1e-5)
    out = call.layer_norm(kernels, x, weight, bias, dtype)
    assert_near(out, expected, activations(kernels, dtype))


def test_rms_norm(kernels, dtype):
    x, weight = 50 * randn(5, 333), randn(333, seed=1)
    expected = torch.rms_norm(x.double(), (333,), weight.double(), 1e-5)
    assert_near(call.rms_norm(kernels, x, weight, dtype), expected, activations(kernels, dtype))


@pytest.mark.parametrize(
    ("shape", "window", "normed"),
    [
        ((2, 2, 128), None, False),
        ((6, 2, 22), None, False),
        ((6, 2, 22), 1, False),
        ((6, 2, 22), 21, False),
        ((3, 1, 22), None, True),
    ],
    ids=str,
)
def test_attention(kernels, dtype, shape, window, normed):
    heads, kv_heads, head_dim = shape
    attention = call.Attention(kernels, dtype, *shape, window=window, normed=normed)
    qkv = randn(100, (heads + 2 * kv_heads) * head_dim).to(activations(kernels, dtype))
    q, k, v = (
        qkv.double().view(100, -1, head_dim).transpose(0, 1).split([heads, kv_heads, kv_heads])
    )
    if normed:
        weights, epsilon = attention.norms.weights.cpu().double(), attention.norms.epsilon
        q, k = (torch.rms_norm(x, (head_dim,), weights[i], epsilon) for i, x in enumerate((q, k)))
    cos, sin = attention.rotary[:100].double().chunk(2, dim=1)

    def rotate(x):
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

    seen = torch.ones(100, 100, dtype=torch.bool).tril().triu(1 - (window or 100))
    expected = scaled_dot_product_attention(
        rotate(q), rotate(k), v, seen, scale=attention.scale, enable_gqa=True
    )
    (out,) = attention((1, 0, qkv))
    assert_near(out, expected.transpose(0, 1).flatten(1), qkv.dtype, kernels.cache_dtype(dtype))


def test_score(kernels):
    logits = (4 * randn(6, 1001)).round(decimals=1)  # Rounded, to have ties.
    logits[5, 3:] = -math.inf
    ids = [0, 1000, 17, 500, int(logits[4].argmax()), 900]
    logprobs, ranks, top_ids, top_logprobs = call.score(kernels, logits, ids, 20)
    expected, order = logits.double().log_softmax(1).sort(descending=True, stable=True)
    assert torch.equal(top_ids.long(), order[:, :20])
    assert ranks.tolist() == [row.tolist().index(i) + 1 for row, i in zip(order, ids, strict=True)]
    assert_near(top_logprobs, expected[:, :20], torch.float32)
    assert_near(logprobs, expected[range(6), ranks - 1], torch.float32)


def test_a_nearly_certain_token_does_not_get_a_logprob_of_zero(kernels):
    logprobs, *_ = call.score(kernels, torch.tensor([[0.0, 30.0, 0.0]]), [1], 1)
    assert logprobs.item() == pytest.approx(-2 * math.exp(-30), rel=1e-5, abs=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_logits_that_are_not_finite_give_a_valid_id_and_a_nan_logprob(kernels, bad):
    logits = randn(4, 211)
    logits[:2], logits[2:, 100] = bad, bad
    requests = [Request((1,), Sampling(temperature=t, top_k=3, top_p=0.5)) for t in (0, 1, 0, 1)]
    ids, _, _ = call.sample(kernels, logits, requests)
    assert all(0 <= token < 211 for token in ids)
    assert call.score(kernels, logits, ids.tolist(), 2)[0].isnan().all()


def process(logits, request):
    """The order of generator.proto, spelled out with sorting."""
    sampling, z = request.sampling, logits.double().clone()
    for token, bias in sampling.logit_bias.items():
        z[token] += bias
    if len(request.resumed_ids) < request.min_tokens:
        z[[*request.stop_token_ids, *([] if request.ignore_eos else [2])]] = -math.inf
    for token in {*request.prompt_ids, *request.resumed_ids}:
        z[token] *= sampling.repetition_penalty ** (-1 if z[token] > 0 else 1)
    for token, count in Counter(request.resumed_ids).items():
        z[token] -= count * sampling.frequency_penalty + sampling.presence_penalty
    if sampling.temperature == 0:
        return z
    z = (z - z.max()) / sampling.temperature
    z[z.exp() < sampling.min_p] = -math.inf
    if sampling.top_k:
        z[z < z.topk(sampling.top_k).values[-1]] = -math.inf
    if sampling.top_p < 1:
        ordered = z.sort(descending=True).values
        z[z < ordered[(ordered.softmax(0).cumsum(0) < sampling.top_p).sum()]] = -math.inf
    return z


def gumbel(request, size):
    """The formula in `noise`, with Python's integers."""

    def mix(x, shifts, factors, width):
        x %= 2**width
        for shift, factor in zip(shifts, (*factors, 1), strict=True):
            x = (x ^ x >> shift) * factor % 2**width
        return x

    def mix64(x):
        return mix(x, (30, 27, 31), (noise.MIX64_A, noise.MIX64_B), 64)

    def mix32(x):
        return mix(x, (16, 13, 16), (noise.MIX32_A, noise.MIX32_B), 32)

    slot = noise.noise_key(request.sampling.seed, request.sample_index)
    history = enumerate(request.prompt_ids + request.resumed_ids)
    key = mix64(slot ^ sum(mix64(slot ^ (at << 32 | token)) for at, token in history))
    bits = np.array([mix32(mix32(token ^ key) + (key >> 32)) for token in range(size)])
    return torch.tensor(-np.log(-np.log1p(-np.minimum((bits + 0.5) / 2**32, noise.BELOW_ONE))))


def test_sample(kernels):
    rng = random.Random(1)
    requests = [
        replace(request, resumed_ids=random_ids(rng, rng.randrange(12), 8))
        for request in random_requests(rng, 80)
    ]
    logits = 2 * randn(80, 211)
    ids, margins, left = call.sample(kernels, logits, requests)
    for row, request in enumerate(requests):
        z = process(logits[row], request)
        best = (z + gumbel(request, 211) if request.sampling.temperature else z).topk(2)
        assert ids[row] == best.indices[0]
        assert margins[row].item() == pytest.approx(
            float(best.values[0] - best.values[1]), abs=1e-3
        )
        assert_near(
            left[row], z if request.processed_logprobs else logits[row].double(), left.dtype
        )


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(temperature=0),
        Sampling(temperature=1e-40),
        Sampling(top_p=0),
        Sampling(top_k=1),
        Sampling(min_p=1),
    ],
)
def test_settings_that_leave_only_the_best_token(kernels, sampling):
    logits = randn(8, 211) / 10
    requests = [Request((1,), replace(sampling, seed=seed)) for seed in range(8)]
    assert call.sample(kernels, logits, requests)[0].tolist() == logits.argmax(1).tolist()


def test_a_tie_goes_to_the_lowest_id(kernels):
    logits = torch.zeros(1, 211)
    logits[0, [200, 35, 19, 34]] = 1
    assert call.sample(kernels, logits, [Request((1,), Sampling(temperature=0))])[0].item() == 19
