"""Each instruction set that this CPU has gives quantized weights the bits of the portable code."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from lockstep_generator.kernels.cpu.backend import CpuKernels
from lockstep_generator.kernels.cpu.quantized.dot import usable_instruction_sets
from tests.support import kernels as call
from tests.support.quantized import random_source


@pytest.mark.parametrize("form", ["q8_0", "q5_0", "q4_k", "q6_k", "fp8_block"])
def test_the_same_bits_even_at_the_largest_sums(form):
    weight, x = random_source(form, 40, 512), call.randn(11, 512)
    x[0], x[1] = 1, -1
    if form != "fp8_block":
        values = weight.values.clone()
        values[0], values[1] = values.max(), values.min()
        weight = replace(weight, values=values)
    results = []
    for name in usable_instruction_sets():
        with closing(CpuKernels(1, name)) as kernels:
            results.append(call.linear(kernels, x, weight, dtype=torch.float16))
    assert len(results) > 1
    for result in results:
        call.assert_same_bits(result, results[-1])
