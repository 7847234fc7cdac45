"""Random quantized weights, and activations that survive any backend's rounding."""

import torch
from torch import Tensor

from lockstep_generator.kernels.sources import CHUNK, Encoding, Float8, Grouped, Quantized

_NAN_BITS = 0x7F  # Of a float8, less its sign.


def random_source(
    encoding: Encoding, outputs: int, inputs: int, generator: torch.Generator
) -> Quantized:
    """Its weights are about 1/√inputs. All of one width have one order, as a gate's must."""
    bits, block, group, signed = encoding.bits, encoding.block, encoding.group, encoding.signed

    def integers(low: int, high: int, columns: int) -> Tensor:
        return torch.randint(low, high, (outputs, columns), generator=generator, dtype=torch.int8)

    def scales(size: float) -> Tensor:
        noise = torch.rand(outputs, -(-inputs // block), generator=generator, dtype=torch.float32)
        return noise.add_(0.5).mul_(size / inputs**0.5).to(encoding.scale_dtype)

    low, size = -(2 ** (bits - 1)) * signed, 2 ** (2 - bits) / (32 if group else 1)
    values = integers(low, low + 2**bits, inputs)
    if encoding.is_float8:
        values[values & _NAN_BITS == _NAN_BITS] = 0
        return Float8(values.view(torch.float8_e4m3fn), scales(0.01), block)
    parts = {}
    if group:
        parts["multipliers"] = integers(-128 * signed, 128 if signed else 64, inputs // group)
    if encoding.has_offsets:
        parts["offsets"] = scales(size * 2 ** (bits - 1))
    if encoding.has_offsets and group:
        parts["offset_multipliers"] = integers(0, 64, inputs // group)
    if encoding.is_reordered:
        parts["order"] = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)).int()
    return Grouped(values, scales(size), bits, block, signed, **parts)


def exact_activations(rows: int, weight: Quantized, generator: torch.Generator) -> Tensor:
    """Rounding them to int8 in the weight's chunks, or to 16 bits, changes nothing."""
    inputs = weight.values.shape[1]
    x = torch.randint(-127, 128, (rows, inputs), generator=generator).float()
    x[:, ::CHUNK] = 127
    steps = torch.randint(-8, -5, (rows, -(-inputs // CHUNK)), generator=generator)
    x *= steps.float().exp2().repeat_interleave(CHUNK, dim=1)[:, :inputs]
    order = weight.order if isinstance(weight, Grouped) else None
    return x if order is None else x[:, order.argsort()]
