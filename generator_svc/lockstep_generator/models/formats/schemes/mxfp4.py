"""MXFP4, in which gpt-oss stores its experts: floats of 4 bits, and a power of two for each 32.

Twice each value is an integer of 5 bits, so the kernels for those compute with them exactly.
"""

import math
from collections.abc import Mapping

import torch

from lockstep_generator.kernels.sources import CHUNK, Grouped, Quantized
from lockstep_generator.models.formats.checkpoint import Stack
from lockstep_generator.models.formats.schemes.base import Form, Header, Module, Scheme
from lockstep_generator.models.formats.schemes.options import Options

_BITS = 5
_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # By code.
_NAN_EXPONENT = 255


class Mxfp4(Scheme):
    name, values, tables = "mxfp4", ("weight",), ()

    def __init__(self, options: Options) -> None:
        """It has no option that changes what the tensors mean."""

    def form(self, module: Module) -> Form:
        raise module.error("weight", "is quantized, and mxfp4 is only for stacked experts")

    def matrix(self, module: Module, outputs: int, inputs: int) -> Quantized:
        raise module.error("weight", "is quantized, and mxfp4 is only for stacked experts")

    def stack_sizes(self, headers: Mapping[str, Header]) -> dict[str, tuple[int, int]]:
        stacks = {key: 2 * math.prod(it.shape) for key, it in headers.items()}
        return {
            key.removesuffix("_blocks"): (count, count * _BITS // 8 + 4 * count // CHUNK)
            for key, count in stacks.items()
            if key.endswith("_blocks")
        }

    def experts(self, module: Module, name: str, form: Stack) -> list[Quantized]:
        shape = form.experts, form.parts * form.outputs, form.inputs // CHUNK
        blocks = module.read(f"{name}_blocks", [torch.uint8], *shape, CHUNK // 2)
        exponents = module.read(f"{name}_scales", [torch.uint8], *shape)
        if exponents.max() == _NAN_EXPONENT:
            raise module.error(f"{name}_scales", "has a scale that is NaN")
        pairs = [(_DOUBLED[byte & 15], _DOUBLED[byte >> 4]) for byte in range(256)]
        values = torch.tensor(pairs, dtype=torch.int8)
        scales = torch.tensor([2.0 ** (it - 128) for it in range(256)], dtype=torch.float32)
        return [
            Grouped(values[codes.int()].flatten(1), scales[powers.int()], _BITS, CHUNK)
            for codes, powers in zip(blocks, exponents, strict=True)
        ]
