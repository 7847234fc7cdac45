"""Projections of one input run together, however each of them is quantized."""

import itertools
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.lora import NO_ADAPTERS
from lockstep_generator.kernels.sources import Dense, are_alike, dequantized
from lockstep_generator.models.adapters.targets import Targets
from lockstep_generator.models.fusion import alike_runs, in_common_form
from lockstep_generator.models.modules import Module
from lockstep_generator.models.residency import Resident
from lockstep_generator.models.shard import WHOLE
from lockstep_generator.models.weights import WeightReader
from tests.support.quantized import FORMS, random_source

INPUTS = 256
ALONE = {"q6_k", "gptq_act_order", "fp8_block"}  # The forms that share no form with another.


def source(form, outputs, seed=0):
    if form != "dense":
        return random_source(form, outputs, INPUTS, seed)
    return Dense(dequantized(random_source("q8_0", outputs, INPUTS, seed)).half())


def reader(kernels, weights):
    """Each bias counts its outputs."""
    checkpoint = Mock()
    checkpoint.matrix = lambda key, *_: weights[key.removesuffix(".weight")]
    checkpoint.read = lambda _, outputs: torch.arange(outputs) / 8
    targets = Targets(kernels, NO_ADAPTERS, torch.float16)
    return WeightReader(kernels, checkpoint, Resident(kernels), targets)


def test_only_neighbours_that_are_alike_are_stacked():
    parts = [source(form, 8) for form in ("q4_k", "q4_k", "q6_k", "q4_k")]
    assert alike_runs(parts) == [slice(0, 2), slice(2, 3), slice(3, 4)]


@pytest.mark.parametrize("forms", [("q4_k", "q4_k", "q6_k"), ("gptq_act_order", "dense", "q8_0")])
@pytest.mark.parametrize("rows", [1, 7])
def test_each_part_writes_its_own_columns_as_it_would_alone(kernels, forms, rows):
    sizes = {"q": 66, "k": 22, "v": 22}
    weights = {name: source(form, sizes[name]) for name, form in zip(sizes, forms, strict=True)}
    weight_reader = reader(kernels, weights)
    x = kernels.new_activations(rows, INPUTS, torch.float16)
    x.copy_(torch.randn(rows, INPUTS, generator=torch.Generator().manual_seed(0)))
    out = kernels.new_activations(rows, 110, torch.float16)
    fused = weight_reader.fused_linear([Module(*it) for it in sizes.items()], INPUTS, bias=True)
    fused.write(x, out, None)
    packed = weight_reader.destination.matrices.values()
    assert {it.encoding for it in packed} == {it.encoding for it in weights.values()}
    for name, columns in zip(sizes, out.split(list(sizes.values()), dim=1), strict=True):
        alone = kernels.new_activations(rows, sizes[name], torch.float16)
        outputs = WHOLE.split(sizes[name])
        reader(kernels, weights).linear(name, outputs, INPUTS, bias=True).write(x, alone, None)
        assert torch.equal(columns, alone)


def test_a_common_form_changes_no_value():
    for forms in itertools.product(FORMS, repeat=2):
        parts = [source(form, 5, seed) for seed, form in enumerate(forms)]
        common = in_common_form(parts)
        assert (common is None) == (forms[0] != forms[1] and bool(ALONE & set(forms))), forms
        if common:
            assert are_alike(common)
            assert all(map(torch.equal, map(dequantized, parts), map(dequantized, common))), forms


def test_k_quants_that_differ_only_in_bits_stay_narrow():
    parts = [source("q4_k", 5), source("q5_k", 5)]
    assert {it.encoding for it in in_common_form(parts)} == {parts[1].encoding}


def test_fp8_by_channel_beside_fp8_in_blocks():
    in_blocks = source("fp8_block", 5)
    parts = [in_blocks, replace(in_blocks, scales=in_blocks.scales[:, :1], block=INPUTS)]
    common = in_common_form(parts)
    assert are_alike(common)
    assert all(map(torch.equal, map(dequantized, parts), map(dequantized, common)))


def test_a_gate_with_no_form_in_common_with_its_partner_is_named(kernels):
    reordered = source("gptq_act_order", 8)
    for up in (source("dense", 8), replace(reordered, order=reordered.order.flip(0))):
        with pytest.raises(StartupError, match="gate and up run as one matmul"):
            reader(kernels, {"gate": reordered, "up": up}).gated_linear(
                ["gate", "up"], WHOLE.split(8), INPUTS, False, "silu"
            )
