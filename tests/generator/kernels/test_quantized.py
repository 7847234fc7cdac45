"""On every backend, each form of quantized weights means what `dequantized` says, in any batch."""

from pathlib import Path

import pytest
import torch
from torch.nn.functional import gelu, silu

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.sources import dequantized
from lockstep_generator.models.config import read_config
from lockstep_generator.startup.self_test import self_test
from lockstep_generator.startup.self_test.quantized import exact_activations
from tests.support import kernels as call
from tests.support.kernels import assert_same_bits, randn
from tests.support.quantized import FORMS, random_source

DTYPE = torch.bfloat16


@pytest.fixture(params=FORMS)
def form(request):
    return request.param


def inputs_for(form):
    """Several blocks, the last of them cut short where the form allows."""
    return 768 if form.endswith("_k") else 601


def test_linear_agrees_with_the_dequantized_weights(kernels, form):
    weight, gate = (random_source(form, 70, inputs_for(form), seed) for seed in (1, 2))
    x = exact_activations(7, weight, torch.Generator().manual_seed(0))
    product, gates = (x.double() @ dequantized(it).double().T for it in (weight, gate))
    bias, onto = randn(70), randn(7, 70)
    # A GPU rounds each weight to the model's dtype before it multiplies.
    tolerance = 1e-4 if kernels.name.startswith("cpu") else 0.04
    for options, expected in (
        ({}, product),
        ({"outputs": 37}, product[:, :37]),
        ({"onto": onto, "bias": bias}, product + bias + onto),
        ({"bias": bias, "activation": "gelu"}, gelu(product + bias, approximate="tanh")),
        ({"gate": gate}, silu(gates) * product),
    ):
        actual = call.linear(kernels, x, weight, dtype=DTYPE, **options)
        torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


def test_rounding_ordinary_activations_costs_little(kernels, form):
    weight, x = random_source(form, 70, inputs_for(form)), randn(4, inputs_for(form))
    expected = x @ dequantized(weight).T
    assert (
        call.linear(kernels, x, weight, dtype=DTYPE) - expected
    ).norm() < 0.008 * expected.norm()


def test_a_row_has_the_same_bits_in_any_batch(kernels_by_threads, form):
    weight, x = random_source(form, 70, inputs_for(form)), randn(70, inputs_for(form))
    x[1, 40], x[2, 7], x[4], x[5] = torch.nan, torch.inf, 0, x[5] * 1e-37
    whole = call.linear(kernels_by_threads[1], x, weight, dtype=DTYPE)
    assert whole.isfinite().any(dim=1).tolist() == [row not in (1, 2) for row in range(70)]
    assert not whole[4].any()
    for count in (1, 2, 3, 4, 5, 6, 7, 25, 65):
        rows, kernels = slice(3, 3 + count), kernels_by_threads[1 + count % 3]
        assert_same_bits(call.linear(kernels, x[rows], weight, dtype=DTYPE), whole[rows])


def test_embed_gives_the_stored_values(kernels, form):
    table, ids = random_source(form, 70, inputs_for(form)), (0, 31, 32, 69, 70)
    expected = torch.cat([dequantized(table)[list(ids[:4])], torch.zeros(1, inputs_for(form))])
    assert torch.equal(call.embed(kernels, table, ids, range(5)), expected)
    learned = randn(*expected.shape)
    expected[:4] = 2 * expected[:4] + learned[:4]
    assert torch.equal(call.embed(kernels, table, ids, range(5), 2.0, learned), expected)


def test_the_self_test_tries_a_models_own_encodings(kernels, target, monkeypatch):
    config, encodings = read_config("target", Path(target)), {FORMS["q6_k"]}
    linear = kernels.linear

    def following_the_batch(x, matrix, out, **options):
        linear(x, matrix, out, **options)
        out.mul_(1.01 if matrix.encoding and len(x) == 1 else 1)

    monkeypatch.setattr(kernels, "graph_sizes", kernels.graph_sizes[:2])
    monkeypatch.setattr(kernels, "linear", following_the_batch)
    with pytest.raises(StartupError, match=r"The linear kernel .* between batches of 1 and"):
        self_test(kernels, config, DTYPE, encodings)
