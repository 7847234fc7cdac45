"""Random weights in each quantized form that the kernels take."""

import torch

from lockstep_generator.kernels.sources import Float8, Grouped

HALF, FLOAT = torch.float16, torch.float32
# By the format that has it: bits, block, the scales' dtype, signed, offsets, group.
FORMS = {
    "q8_0": (8, 32, HALF, True, False, 0),
    "q4_0": (4, 32, HALF, True, False, 0),
    "q5_0": (5, 32, HALF, True, False, 0),
    "q4_k": (4, 256, HALF, False, True, 32),
    "q5_k": (5, 256, HALF, False, True, 32),
    "q6_k": (6, 256, HALF, True, False, 16),
    "awq": (4, 128, FLOAT, False, True, 0),
    "gptq_act_order": (4, 128, FLOAT, False, True, 0),
    "int8_channel": (8, 2**30, FLOAT, True, False, 0),
    "fp8_block": None,
}


def random_source(form, outputs, inputs, seed=0):
    """Its weights are about 1/√inputs. K-quants need a multiple of 256 inputs."""
    generator = torch.Generator().manual_seed(seed)

    def integers(low, high, columns):
        return torch.randint(low, high, (outputs, columns), generator=generator, dtype=torch.int8)

    def scales(block, size, dtype=FLOAT):
        noise = torch.rand(outputs, -(-inputs // block), generator=generator)
        return ((0.5 + noise) * size / inputs**0.5).to(dtype)

    if form == "fp8_block":
        bits = integers(-128, 128, inputs)
        bits[bits & 0x7F == 0x7F] = 0  # NaN
        return Float8(bits.view(torch.float8_e4m3fn), scales(128, 0.01), 128)
    bits, block, dtype, signed, has_offsets, group = FORMS[form]
    low, size = -(2 ** (bits - 1)) * signed, 2 ** (2 - bits) / (32 if group else 1)
    parts = {}
    if group:
        parts["multipliers"] = integers(-128 * signed, 128 if signed else 64, inputs // group)
    if has_offsets:
        parts["offsets"] = scales(block, size * 2 ** (bits - 1), dtype)
    if has_offsets and group:
        parts["offset_multipliers"] = integers(0, 64, inputs // group)
    if form == "gptq_act_order":  # The same for any seed, as for a gate and its partner.
        parts["order"] = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)).int()
    values = integers(low, low + 2**bits, inputs)
    return Grouped(values, scales(block, size, dtype), bits, block, signed, **parts)
