"""--quantize rounds well, and to the same values everywhere."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.sources import dequantized
from lockstep_generator.models.formats.quantizing import quantize
from lockstep_generator.startup import loading
from tests.support.models import write_model
from tests.support.schemes import digest, write_quantized_model

# These enter users' fingerprints: raise QUANTIZED_NUMERICS_VERSION if they must change.
DIGESTS = {4: "6fc32857f750d57d", 8: "f0f3200d3911647c"}


def weight(outputs=700, inputs=1000):
    """Bell-shaped, from integers alone, since torch's normal values follow the CPU."""
    generator = torch.Generator().manual_seed(0)
    sums = torch.randint(-1000, 1001, (4, outputs, inputs), generator=generator).sum(dim=0)
    return (sums * 2.0**-15).bfloat16()


def rounded(bits, threads=1):
    return digest(dequantized(quantize(weight(), bits, threads)))


def error(original, approximate):
    return ((approximate - original).norm() / original.norm()).item()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("threads", [1, 3])
def test_any_number_of_threads_gives_the_recorded_values(bits, threads):
    assert rounded(bits, threads) == DIGESTS[bits]


def test_a_cpu_with_no_vector_extensions_gives_the_recorded_values():
    code = f"import runpy; print(*map(runpy.run_path({__file__!r})['rounded'], (4, 8)))"
    plain = {"NUMBA_CPU_NAME": "generic", "ATEN_CPU_CAPABILITY": "default"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | plain)
    assert printed.decode().split() == [DIGESTS[4], DIGESTS[8]]


def test_int8_is_within_half_a_step():
    original = weight(50, 70).float()
    source = quantize(original, 8)
    steps = source.scales.float().repeat_interleave(32, dim=1)[:, :70]
    assert ((dequantized(source) - original).abs() <= steps * 0.501).all()
    assert (source.values[:, :32].abs().amax(dim=1) == 127).all()


def test_the_search_beats_scaling_by_the_largest_weight():
    original = weight(50, 256).float()
    blocks = original.view(-1, 32)
    scales = blocks.gather(1, blocks.abs().argmax(dim=1, keepdim=True)) / -8
    plain = ((blocks / scales).round().clamp(-8, 7) * scales).view_as(original)
    source = quantize(original, 4)
    assert (source.values.min(), source.values.max()) == (-8, 7)
    assert error(original, dequantized(source)) < 0.96 * error(original, plain)


@pytest.mark.parametrize("bits", [4, 8])
def test_an_odd_block_harms_no_other(bits):
    original = weight(5, 64).float()
    expected = dequantized(quantize(original, bits))
    original[0, :32], original[1, :32] = 0, 1e-30
    original[2, 3], original[3, 3] = torch.nan, torch.inf
    result = dequantized(quantize(original, bits))
    assert torch.equal(result[:, 32:], expected[:, 32:])
    assert not result[:2, :32].any()
    assert not result[2:4, 3].isfinite().any(), "a broken weight must not pass for a sound one"


def packed_bits(workshop, **settings):
    """Of each matrix in turn: the embedding, the head, and then the layers."""
    backend = type(workshop.models().target.kernels)
    with mock.patch.object(backend, "pack", autospec=True, side_effect=backend.pack) as pack:
        workshop.models(**settings)
    return [getattr(call.args[1], "bits", 16) for call in pack.call_args_list]


def test_int4_keeps_8_bits_for_the_embedding_the_head_and_the_values(workshop):
    assert packed_bits(workshop, quantize="int4") == [8, 8, *[4, 8, 4, 4, 4] * 2]
    assert packed_bits(workshop, quantize="int8") == [8] * 10


@pytest.mark.parametrize(
    ("quantizes_drafts", "flag", "bits"), [(False, None, 16), (True, None, 8), (False, "int4", 8)]
)
def test_a_16_bit_draft(workshop, kernels, drafts, monkeypatch, quantizes_drafts, flag, bits):
    monkeypatch.setattr(kernels, "quantizes_drafts", quantizes_drafts)
    packed = packed_bits(workshop, draft=drafts["useless"], speculate=2, quantize=flag)
    assert packed[-6:] == [bits] * 6


def test_a_quantized_draft_stays_as_it_is(workshop, tmp_path):
    draft = write_quantized_model(tmp_path, "awq")
    packed = packed_bits(workshop, draft=draft, speculate=2, quantize="int8")
    assert packed[-6:] == [16, 16, 4, 4, 4, 4]


def test_a_quantized_target_is_refused(workshop, tmp_path):
    with pytest.raises(StartupError, match=r"--quantize .* already quantized \(awq\)"):
        workshop.models(model=write_quantized_model(tmp_path, "awq"), quantize="int8")


@pytest.mark.parametrize(("flag", "bytes_a_weight"), [("int8", 1.0625), ("int4", 0.5625)])
def test_memory_is_planned_for_the_quantized_size(
    workshop, kernels, tmp_path, flag, bytes_a_weight
):
    model = str(write_model(tmp_path, vocab_size=4, intermediate_size=5000))
    with mock.patch.object(loading, "plan_capacity", wraps=loading.plan_capacity) as plan:
        workshop.models(model=model)
        workshop.models(model=model, quantize=flag)
    logits = 4 * kernels.logit_rows * 4
    stored, quantized = (call.args[3] - logits for call in plan.call_args_list)
    assert quantized == pytest.approx(stored / 2 * bytes_a_weight, rel=0.01)
