"""On every backend, new weights can be packed into the memory that a matrix already holds."""

import pytest
import torch

from lockstep_generator.kernels.sources import Dense
from tests.support import kernels as call
from tests.support.kernels import assert_same_bits, randn
from tests.support.quantized import random_source


@pytest.mark.parametrize("form", ["dense", "q4_0", "gptq_act_order"])
@pytest.mark.parametrize("kind", ["plain", "biased", "gated"])
def test_a_captured_matmul_uses_the_weights_that_are_packed_in_later(kernels, dtype, kind, form):
    def pack(seed, **options):
        weight, gate = (
            Dense((seed * randn(97, 70, seed=it) / 8).to(dtype))
            if form == "dense"
            else random_source(form, 97, 70, it)
            for it in (seed, seed + 9)
        )
        if kind == "biased":
            options |= {"bias": randn(97, seed=seed), "activation": "gelu"}
        if kind == "gated":
            options["gate"] = gate
        return kernels.pack(weight, **options)

    def addresses(matrix):
        return [
            it.data_ptr()
            for it in (matrix.data, *matrix.tables, matrix.bias, matrix.order)
            if it is not None
        ]

    x = call.put(kernels, randn(5, 70), dtype)
    out, fresh = (call.blank(kernels, 5, 97, dtype) for _ in range(2))
    matrix = pack(1)
    before, replay = addresses(matrix), kernels.capture(lambda: kernels.linear(x, matrix, out))
    replay()
    old = out.clone()
    assert addresses(pack(2, into=matrix)) == before
    replay()
    kernels.linear(x, pack(2), fresh)
    assert_same_bits(out.cpu(), fresh.cpu())
    assert not torch.equal(out, old)


@pytest.mark.parametrize(
    "change",
    [
        {"weight": Dense(torch.ones(96, 70))},
        {"weight": Dense(torch.ones(97, 69))},
        {"weight": Dense(torch.ones(97, 70).half())},
        {"gate": Dense(torch.ones(97, 70))},
        {"bias": torch.ones(97)},
        {"activation": "gelu"},
        {"weight": random_source("q8_0", 97, 70)},
    ],
    ids=["outputs", "inputs", "dtype", "gate", "bias", "activation", "encoding"],
)
def test_weights_of_another_form_are_refused_before_any_is_written(kernels, change):
    matrix = kernels.pack(Dense(randn(97, 70)))
    before = matrix.data.clone()
    with pytest.raises(ValueError, match="cannot replace"):
        kernels.pack(**{"weight": Dense(torch.ones(97, 70))} | change, into=matrix)
    assert torch.equal(matrix.data, before)
