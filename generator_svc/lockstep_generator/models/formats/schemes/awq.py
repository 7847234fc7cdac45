"""AWQ in its GEMM layout, as AutoAWQ writes it."""

from lockstep_generator.kernels.sources import Grouped
from lockstep_generator.models.formats.schemes.base import FLOATS, Form, Module, Scheme
from lockstep_generator.models.formats.schemes.decoding import (
    WORD,
    blocks,
    finite,
    grouped,
    unpack_rows,
    words,
)
from lockstep_generator.models.formats.schemes.options import Options

# An int32 holds eight outputs: the even ones in its low half, the odd ones in its high half.
_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


class Awq(Scheme):
    name, values, tables = "awq", ("qweight",), ("qzeros", "scales")
    takes_transposed = True

    def __init__(self, options: Options) -> None:
        for spelling in ("version", "format", "checkpoint_format"):
            options.choice(spelling, "gemm", default="gemm")
        if options.stored.get("backend") == "llm-awq":  # Which implies a layout of its own.
            raise options.unsupported("backend", "the gemm layout")
        options.choice("zero_point", True, default=True)
        bits = options.choice("bits", 4, default=4)
        self._form = Form(bits, options.group_size(default=128), symmetric=False)

    def form(self, module: Module) -> Form:
        return self._form

    def matrix(self, module: Module, outputs: int, inputs: int) -> Grouped:
        count, width = blocks(self._form, inputs), words(outputs, 4)
        codes, zeros = (
            unpack_rows(module.read(part, WORD, height, width).T, 4, outputs, _PLACES)
            for part, height in (("qweight", inputs), ("qzeros", count))
        )
        scales = finite(module, "scales", module.read("scales", FLOATS, count, outputs))
        return grouped(self._form, codes, scales.T, zeros)
