"""What the shared suites are too small to reach: every tile, and the pipeline's steady state."""

import pytest
import torch
from torch.nn.functional import silu

from lockstep_generator.kernels.cuda import tiles
from lockstep_generator.kernels.sources import Dense
from tests.generator.kernels.test_reference import assert_near
from tests.support import kernels as call
from tests.support.kernels import assert_same_bits, randn

HALF = torch.float16
ONE_OF_EACH_TILE = 1, 17, 33, 65, 129, 257


@pytest.mark.parametrize("inputs", [128, 1300], ids=["one part", "an uneven five"])
def test_every_tile_gives_the_same_bits(kernels, inputs):
    x, weight = randn(600, inputs).to(HALF), (randn(130, inputs, seed=1) / 32).to(HALF)
    onto = randn(600, 130, seed=2)  # Adding keeps float32, so no rounding hides a difference.
    whole = call.linear(kernels, x, weight, onto=onto)
    assert_near(whole, x.double() @ weight.double().T + onto, torch.float32)
    for count in (16, 64, *ONE_OF_EACH_TILE):
        rows = slice(7, 7 + count)
        assert_same_bits(call.linear(kernels, x[rows], weight, onto=onto[rows]), whole[rows])


@pytest.mark.parametrize(
    ("outputs", "gated", "parts"),
    [(8192, False, 1), (2048, False, 4), (14336, True, 1)],
    ids=["one part", "four parts", "gate and up"],
)
def test_deep_aligned_sums_refill_every_stage(
    kernels, on_gpu, unsettled, monkeypatch, outputs, gated, parts
):
    """A real model's loop: no mask on the inputs, and each buffer of shared memory used often."""
    inputs, dtype, device = 8192, torch.bfloat16, kernels.device
    if not on_gpu:  # A chip so small that 128 rows of weights are cut up as these would be.
        outputs = 64 if gated else 128
        monkeypatch.setattr(tiles, "ENOUGH_PROGRAMS", 2 * parts)
    generator = torch.Generator(device).manual_seed(0)
    x, weight, gate = (
        (torch.randn(rows, inputs, generator=generator, device=device) * scale).to(dtype)
        for rows, scale in ((264, 1), (outputs, inputs**-0.5), (outputs, inputs**-0.5))
    )
    matrix = kernels.pack(Dense(weight), gate=Dense(gate) if gated else None)
    operands = tiles.operands_of(matrix, dtype)
    assert tiles.parts_of(operands) == parts

    def product(rows):
        out = call.blank(kernels, len(x[rows]), outputs, torch.float32)
        kernels.linear(call.put(kernels, x[rows], dtype), matrix, out)
        return out

    whole, expected = product(slice(None)), x.double() @ weight.double().T
    if gated:
        expected *= silu(x.double() @ gate.double().T)
    # One step of inputs lost or repeated is off by 0.1. Tensor cores truncate, and drift by 1e-5.
    torch.testing.assert_close(whole.double(), expected, atol=1e-3, rtol=1e-3)
    for count in ONE_OF_EACH_TILE if on_gpu else (1, 33, 65):
        tile = tiles.choose_tile(operands, count, kernels._device.shared_memory)
        assert inputs // parts // operands.step > 4 * tile.stages
        rows = slice(7, 7 + count)
        for out in unsettled(lambda rows=rows: product(rows)):
            assert_same_bits(out, whole[rows])
