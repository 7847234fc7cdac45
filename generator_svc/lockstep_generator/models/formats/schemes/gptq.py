"""GPTQ, as AutoGPTQ and GPTQModel write it."""

from torch import Tensor

from lockstep_generator.kernels.sources import Grouped
from lockstep_generator.models.formats.schemes.base import FLOATS, Form, Module, Scheme
from lockstep_generator.models.formats.schemes.decoding import (
    WORD,
    blocks,
    finite,
    grouped,
    read_order,
    unpack_columns,
    words,
)
from lockstep_generator.models.formats.schemes.options import Options

_ONE_IN_EACH_PLACE = {4: 0x11111111, 8: 0x01010101}


class Gptq(Scheme):
    name, values, tables = "gptq", ("qweight",), ("qzeros", "scales", "g_idx")
    takes_transposed = True

    def __init__(self, options: Options) -> None:
        options.refuse("is_marlin_format", "adapter", "rotation")
        options.choice("pack_dtype", "int32", default="int32")
        if any(not rule.startswith("-:") for rule in options.part("dynamic").stored):
            raise options.unsupported("dynamic", "only rules that exclude modules")
        spelling = "checkpoint_format" if "checkpoint_format" in options.stored else "format"
        self._format = options.choice(spelling, "gptq", "gptq_v2", default="gptq")
        self._act_order = options.choice("desc_act", True, False, default=False)
        # Where `sym` is not stated, the stored zero points are right either way.
        symmetric = options.choice("sym", True, False, default=False)
        bits = options.choice("bits", 4, 8)
        self._form = Form(bits, options.group_size(default=128), symmetric=symmetric)

    def form(self, module: Module) -> Form:
        return self._form

    def matrix(self, module: Module, outputs: int, inputs: int) -> Grouped:
        form, count = self._form, blocks(self._form, inputs)
        packed = module.read("qweight", WORD, words(inputs, form.bits), outputs)
        scales = finite(module, "scales", module.read("scales", FLOATS, count, outputs))
        if self._act_order and count > 1 and "g_idx" not in module:
            raise module.error("g_idx", "is missing, and the config sets desc_act")
        order = read_order(module, "g_idx", form, inputs)
        codes = unpack_columns(packed.T, form.bits, inputs)
        return grouped(form, codes, scales.T, self._zeros(module, count, outputs), order)

    def _zeros(self, module: Module, count: int, outputs: int) -> Tensor | None:
        bits = self._form.bits
        packed = module.read("qzeros", WORD, count, words(outputs, bits))
        if self._format == "gptq":
            # The first format stores each less one. GPTQModel subtracts from the whole word, so a
            # zero point of 0 borrows from the next, and only adding to the whole word restores it.
            packed = packed + _ONE_IN_EACH_PLACE[bits]
        zeros = unpack_columns(packed, bits, outputs).T
        if not self._form.symmetric:
            return zeros
        if (zeros != 2 ** (bits - 1)).any():
            raise module.error(
                "qzeros", f"is not what the config's sym and its format {self._format} call for"
            )
        return None
