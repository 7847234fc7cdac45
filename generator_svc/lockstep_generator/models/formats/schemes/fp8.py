"""FP8 as transformers and AutoFP8 write it."""

import math

from lockstep_generator.kernels.sources import Float8
from lockstep_generator.models.formats.schemes.base import Form, Module, Scheme
from lockstep_generator.models.formats.schemes.decoding import read_float8
from lockstep_generator.models.formats.schemes.options import WHOLE, Options


class Fp8(Scheme):
    # Despite its name, weight_scale_inv multiplies the values, as weight_scale does.
    name, values, tables = "fp8", ("weight",), ("weight_scale_inv", "weight_scale")

    def __init__(self, options: Options) -> None:
        options.choice("fmt", "e4m3", default="e4m3")
        options.choice("scale_fmt", "float", "ue8m0", default="float")
        options.choice("activation_scheme", "dynamic", "static", default="dynamic")
        in_blocks = "weight_block_size" in options.stored
        self._tile = options.tile("weight_block_size") if in_blocks else None

    def form(self, module: Module) -> Form:
        if self._tile:
            outputs, inputs = self._tile
            return Form(8, inputs, outputs, is_float8=True)
        header = module.headers.get(self._scale(module))
        by_channel = header is not None and math.prod(header.shape) > 1
        return Form(8, WHOLE, 1 if by_channel else WHOLE, is_float8=True)

    def matrix(self, module: Module, outputs: int, inputs: int) -> Float8:
        return read_float8(module, self._scale(module), self.form(module), outputs, inputs)

    def _scale(self, module: Module) -> str:
        stored = [part for part in self.tables if part in module]
        if len(stored) > 1:
            raise module.error(stored[0], f"stands beside {stored[1]}, and only one can apply")
        return stored[0] if stored else self.tables[0]
