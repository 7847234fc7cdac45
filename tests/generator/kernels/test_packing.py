"""On every backend, new weights can be packed into the memory that a matrix already holds."""

import pytest
import torch

from lockstep_generator.kernels.sources import Dense, Grouped
from tests.support import kernels as call
from tests.support.kernels import assert_same_bits, randn


@pytest.mark.parametrize("quantized", [False, True], ids=["dense", "quantized"])
@pytest.mark.parametrize("kind", ["plain", "biased", "gated"])
def test_a_captured_matmul_uses_the_weights_that_are_packed_in_later(
    kernels, dtype, kind, quantized
):
    def pack(seed, **options):
        weight, gate = ((seed * randn(97, 70, seed=seed + i) / 8).to(dtype) for i in (0, 9))
        if kind == "biased":
            options |= {"bias": randn(97, seed=seed), "activation": "gelu"}
        if kind == "gated":
            options["gate"] = call.source(kernels, gate, quantized)
        return kernels.pack(call.source(kernels, weight, quantized), **options)

    def addresses(matrix):
        return [it.data_ptr() for it in (matrix.data, matrix.scales, matrix.bias) if it is not None]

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
    ],
    ids=["outputs", "inputs", "dtype", "gate", "bias", "activation"],
)
def test_weights_of_another_form_are_refused_before_any_is_written(kernels, change):
    matrix = kernels.pack(Dense(randn(97, 70)))
    before = matrix.data.clone()
    with pytest.raises(ValueError, match="cannot replace"):
        kernels.pack(**{"weight": Dense(torch.ones(97, 70))} | change, into=matrix)
    assert torch.equal(matrix.data, before)


def test_groups_that_no_kernel_reads_are_refused(kernels):
    with pytest.raises(ValueError, match="backend takes"):
        kernels.pack(Grouped(torch.ones(8, 64, dtype=torch.int8), torch.ones(8, 2)))
