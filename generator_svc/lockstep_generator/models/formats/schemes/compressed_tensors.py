"""compressed-tensors, as LLM Compressor writes it: int4, int8 and FP8 weights."""

import re

import torch
from torch import Tensor

from lockstep_generator.kernels.sources import Quantized
from lockstep_generator.models.formats.schemes.base import FLOATS, Form, Module, Scheme
from lockstep_generator.models.formats.schemes.decoding import (
    WORD,
    blocks,
    grouped,
    read_float8,
    read_order,
    read_table,
    unpack_columns,
    unpack_rows,
    words,
)
from lockstep_generator.models.formats.schemes.options import WHOLE, Options

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_ACT_ORDERS: tuple[str | bool, ...] = ("weight", "static", "group", "dynamic", True, False)
_ZEROS = "weight_zero_point"
# What a group may say of its weights. The last four add nothing to what the tensors say.
_WEIGHT_OPTIONS = frozenset(
    ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder")
) | {"observer", "observer_kwargs", "scale_dtype", "zp_dtype"}


class CompressedTensors(Scheme):
    name, values = "compressed-tensors", ("weight_packed", "weight")
    tables = ("weight_scale", _ZEROS, "weight_g_idx", "weight_shape")

    def __init__(self, options: Options) -> None:
        options.refuse("transform_config")
        options.part("sparsity_config").choice("format", "dense", default="dense")
        options.choice("format", *_FORMATS, "mixed-precision")
        self._forms: dict[str, Form] = {}  # By target: a module's name, a pattern or a class.
        self._act_order: set[str] = set()
        groups = options.part("config_groups")
        for group in map(groups.part, groups.stored):
            if "weights" in group.stored:
                group.choice("format", *_FORMATS, default=_FORMATS[0])
                weights, targets = group.part("weights"), _targets(group)
                self._forms |= dict.fromkeys(targets, _form(weights))
                order = weights.choice("actorder", *_ACT_ORDERS, default=False)
                self._act_order.update(targets if order in (True, "group", "dynamic") else ())

    def form(self, module: Module) -> Form:
        return self._forms[self._target(module)]

    def matrix(self, module: Module, outputs: int, inputs: int) -> Quantized:
        form, order = self.form(module), self._order(module, inputs)
        if "weight_shape" in module:
            shape = module.read("weight_shape", (torch.int32, torch.int64), 2).tolist()
            if shape != [outputs, inputs]:
                wanted = f"where the config calls for {[outputs, inputs]}"
                raise module.error("weight_shape", f"is {shape}, {wanted}")
        zeros = _zeros(module, form, outputs, inputs)
        if form.is_float8:
            if order is not None:
                raise module.error("weight_g_idx", "reorders FP8 weights, which is not supported")
            return read_float8(module, "weight_scale", form, outputs, inputs)
        if "weight_packed" in module:
            packed = module.read("weight_packed", WORD, outputs, words(inputs, form.bits))
            codes = unpack_columns(packed, form.bits, inputs)
        else:
            values = module.read("weight", (torch.int8,), outputs, inputs)
            codes = _codes(module, "weight", values, form.bits)
        scales = read_table(module, "weight_scale", FLOATS, form, outputs, inputs)
        return grouped(form, codes, scales, zeros, order)

    def _target(self, module: Module) -> str:
        """As the package chooses: by name, else by the first pattern in order, else by class."""
        patterns = sorted(it for it in self._forms if it.startswith("re:"))
        matched = [it for it in patterns if re.match(it.removeprefix("re:"), module.name)]
        kind = "Embedding" if module.name.endswith("embed_tokens") else "Linear"
        for target in (module.name, *matched, kind):
            if target in self._forms:
                return target
        raise module.error("weight", "is quantized, but none of the config_groups targets it")

    def _order(self, module: Module, inputs: int) -> Tensor | None:
        if self._target(module) in self._act_order and "weight_g_idx" not in module:
            raise module.error("weight_g_idx", "is missing, and the config's actorder needs it")
        return read_order(module, "weight_g_idx", self.form(module), inputs)


def _targets(group: Options) -> list[str]:
    targets = group.stored.get("targets")
    if not (isinstance(targets, list) and all(isinstance(it, str) for it in targets)):
        raise group.unsupported("targets", "a list of names")
    try:
        for target in targets:
            re.compile(target[3:] if target.startswith("re:") else "")
    except re.error as error:
        raise group.unsupported("targets", f"valid patterns only ({error})") from error
    return targets


def _form(weights: Options) -> Form:
    weights.refuse(*sorted(weights.stored.keys() - _WEIGHT_OPTIONS))
    is_float8 = weights.choice("type", "int", "float", default="int") == "float"
    bits = weights.choice("num_bits", *((8,) if is_float8 else (4, 8)), default=8)
    symmetric = weights.choice(
        "symmetric", *((True,) if is_float8 else (True, False)), default=True
    )
    implied = "group" if "group_size" in weights.stored else "tensor"
    match weights.choice("strategy", "tensor", "channel", "group", "block", default=implied):
        case "tensor":
            outputs, inputs = WHOLE, WHOLE
        case "channel":
            outputs, inputs = 1, WHOLE
        case "group":
            outputs, inputs = 1, weights.group_size()
        case _:
            outputs, inputs = weights.tile("block_structure")
    return Form(bits, inputs, outputs, symmetric, is_float8)


def _zeros(module: Module, form: Form, outputs: int, inputs: int) -> Tensor | None:
    if form.symmetric:  # Early versions of the package saved their zero points of 0.
        if _ZEROS in module and module.load(f"{module.name}.{_ZEROS}").float().any():
            raise module.error(_ZEROS, "is not 0, and the config says that weights are symmetric")
        return None
    if _ZEROS in module and module.headers[_ZEROS].dtype == "I32":
        packed = module.read(_ZEROS, WORD, words(outputs, form.bits), blocks(form, inputs))
        return unpack_rows(packed, form.bits, outputs)
    values = read_table(module, _ZEROS, (torch.int8,), form, outputs, inputs)
    return _codes(module, _ZEROS, values, form.bits)


def _codes(module: Module, part: str, values: Tensor, bits: int) -> Tensor:
    """Signed values as the packed format holds them: counted from the lowest."""
    codes: Tensor = values.view(torch.uint8) + 2 ** (bits - 1)
    if int(codes.max()) >= 2**bits:
        raise module.error(part, f"holds values that do not fit in {bits} bits")
    return codes
