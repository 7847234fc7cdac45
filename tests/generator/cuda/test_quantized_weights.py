"""What the shared suite does not reach: exact weights, rarer encodings, every tile, and memory."""

from dataclasses import replace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from lockstep_generator.kernels.cuda import packing, tiles
from lockstep_generator.kernels.sources import Float8, Grouped, dequantized
from tests.generator.cuda.test_matmul import ONE_OF_EACH_TILE
from tests.support import kernels as call
from tests.support.kernels import assert_same_bits, randn
from tests.support.quantized import FORMS, random_source

BRAIN, HALF, FLOAT = torch.bfloat16, torch.float16, torch.float32
WHOLE_ROW = 2**30
# Bits, block, the scales' dtype, and whether it has offsets and an order.
RARER = {
    "int8 with offsets, reordered": (8, 128, FLOAT, True),
    "blocks of 32 with float32 offsets": (4, 32, FLOAT, True),
    "blocks of 32 with float16 offsets": (5, 32, HALF, True),
    "blocks of 64": (4, 64, HALF, False),
    "blocks of 96": (4, 96, FLOAT, True),
    "6 bits with no multipliers": (6, 96, HALF, False),
    "a float16 scale a row": (4, WHOLE_ROW, HALF, True),
}


def make(form, outputs, inputs):
    if form in FORMS:
        return random_source(form, outputs, inputs + -inputs % 256 * form.endswith("_k"))
    if form == "fp8 with a scale a row":
        source = random_source("fp8_block", outputs, inputs)
        return Float8(source.values, source.scales[:, :1], inputs)
    bits, block, dtype, has_more = RARER[form]
    values = random_source("q8_0", outputs, inputs).values >> 8 - bits
    scales, offsets = (randn(2, outputs, -(-inputs // block)) / 100).to(dtype)
    source = Grouped(values, scales, bits, block)
    order = randn(inputs).argsort().int()
    return replace(source, offsets=offsets, order=order) if has_more else source


def held_bytes(matrix):
    return sum(it.nbytes for it in (matrix.data, *matrix.tables))


@pytest.mark.parametrize("form", [*FORMS, *RARER, "fp8 with a scale a row"])
def test_each_weight_is_the_dequantized_one_rounded_once(kernels, form):
    """A row with a single 1 reads out one input's weights."""
    source = make(form, 40, 201)
    weights = dequantized(source)
    read = call.linear(kernels, torch.eye(weights.shape[1]), source, dtype=BRAIN, out_dtype=FLOAT)
    assert torch.equal(read, weights.T.to(BRAIN).float())
    assert torch.equal(call.embed(kernels, source, (39, 0), range(2)), weights[[39, 0]])


@pytest.mark.parametrize("dtype", [HALF, FLOAT])
def test_every_float8_is_read_exactly(kernels, dtype):
    codes = [code for code in range(256) if code & 0x7F != 0x7F]  # The others are NaN.
    values = torch.tensor(codes, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None]
    source = Float8(values, torch.ones(len(codes), 1), 128)
    assert torch.equal(
        call.linear(kernels, torch.ones(1, 1), source, dtype=dtype), values.float().T
    )


@pytest.mark.parametrize("form", FORMS)
def test_deep_sums_have_the_same_bits_with_every_tile(kernels, on_gpu, unsettled, form):
    """In parts that start within a block. On a GPU each refills every stage of the pipeline."""
    source = make(form, *((2560, 8448) if on_gpu else (64, 1792)))
    (outputs, inputs), matrix = source.values.shape, kernels.pack(source)
    assert tiles.parts_of(tiles.operands_of(matrix, BRAIN)) > 1
    x = call.put(kernels, randn(264, inputs), BRAIN)

    def product(rows):
        out = call.blank(kernels, len(x[rows]), outputs, FLOAT)
        kernels.linear(x[rows], matrix, out)
        return out.cpu()

    whole, expected = (
        product(slice(None)),
        x.cpu().float() @ dequantized(source).to(BRAIN).float().T,
    )
    torch.testing.assert_close(whole, expected, atol=2e-3, rtol=2e-3)
    for count in ONE_OF_EACH_TILE if on_gpu else (1, 65):
        rows = slice(7, 7 + count)
        for out in unsettled(lambda rows=rows: product(rows)):
            assert_same_bits(out, whole[rows])


@pytest.mark.parametrize("form", ["q4_0", "gptq_act_order"])
@pytest.mark.parametrize("add", [False, True])
def test_only_the_columns_of_a_slice_are_written(kernels, form, add):
    source, x = make(form, 44, 70), randn(3, 70)
    onto = randn(3, 200, seed=1)
    wide = call.put(kernels, onto, FLOAT)
    kernels.linear(call.put(kernels, x, BRAIN), kernels.pack(source), wide[:, 22:66], add=add)
    alone = call.linear(kernels, x, source, onto=onto[:, 22:66] * add, dtype=BRAIN)
    assert torch.equal(wide.cpu(), torch.cat([onto[:, :22], alone, onto[:, 66:]], dim=1))


def test_rows_that_outgrow_the_scratch_are_reordered_in_turns(kernels, monkeypatch):
    source, x = make("gptq_act_order", 40, 128), randn(11, 128)
    at_once = call.linear(kernels, x, source, dtype=BRAIN)
    monkeypatch.setattr(kernels._linear, "_reordered", kernels._linear._reordered[: 4 * 128 * 2])
    assert_same_bits(call.linear(kernels, x, source, dtype=BRAIN), at_once)


@pytest.mark.parametrize("form", FORMS)
def test_weights_take_about_their_stored_bits(kernels, form):
    stored = {"q8_0": 8.5, "q4_0": 4.5, "q5_0": 5.5, "q4_k": 4.5, "q5_k": 5.5, "q6_k": 6.5625}
    stored |= {"awq": 4.5, "gptq_act_order": 4.5, "int8_channel": 8, "fp8_block": 8.25}
    bits = 8 * held_bytes(kernels.pack(make(form, 128, 2048))) / (128 * 2048)
    assert bits < stored[form] + 0.13


@pytest.mark.parametrize("form", ["q6_k", "awq", "fp8_block"])
def test_packing_in_pieces_takes_little_more_than_the_result(kernels, on_gpu, monkeypatch, form):
    if on_gpu:
        pytest.skip("a GPU's allocator rounds sizes up")
    weight, gate = (random_source(form, 1000, 1024, seed) for seed in (1, 2))
    at_once = kernels.pack(weight, gate=gate)
    monkeypatch.setattr(packing, "_WEIGHTS_AT_ONCE", 2**16)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        matrix = kernels.pack(weight, gate=gate)
    events = recorded.profiler.kineto_results.events()
    changes = sorted((it.start_ns(), it.nbytes()) for it in events if it.name() == "[memory]")
    peak = torch.tensor([change for _, change in changes]).cumsum(0).max()
    assert held_bytes(matrix) <= peak < held_bytes(matrix) + 6 * 2**16
    for ours, theirs in zip(*((it.data, *it.tables) for it in (matrix, at_once)), strict=True):
        assert torch.equal(ours, theirs)
