"""Finds a checkpoint's quantized modules from its headers, before any weight is read."""

from collections.abc import Callable, Mapping

from torch import Tensor

from lockstep_generator.models.formats.schemes.base import Header, Module, Scheme

_FLOATS = ("BF16", "F16", "F32")
# Only quantized modules have these, in one scheme or another.
_SIGNS = ("qweight", "qzeros", "scales", "weight_packed", "weight_scale", "weight_scale_inv")
# How activations and the KV cache were quantized elsewhere. Lockstep uses none of them.
_ACTIVATION_TABLES = (
    *("input_scale", "input_zero_point", "output_scale", "output_zero_point"),
    *("activation_scale", "k_scale", "v_scale", "kv_scale"),
)


def quantized_modules(
    model: str, scheme: Scheme | None, headers: Mapping[str, Header], load: Callable[[str], Tensor]
) -> dict[str, tuple[Scheme, Module]]:
    """By the key that the weight would have if it were not quantized."""
    parts: dict[str, dict[str, Header]] = {}
    for key, header in headers.items():
        name, _, part = key.rpartition(".")
        parts.setdefault(name, {})[part] = header
    modules = (Module(model, name, its, load) for name, its in parts.items())
    quantized = [module for module in modules if _is_quantized(module, scheme)]
    return {f"{module.name}.weight": (scheme, module) for module in quantized if scheme}


def _is_quantized(module: Module, scheme: Scheme | None) -> bool:
    """Refuses a tensor that the scheme does not explain: it may change what the others mean."""
    weight = module.headers.get("weight")
    is_float = weight is not None and weight.dtype in _FLOATS
    signs = [part for part in _SIGNS if part in module]
    if not signs and (is_float or weight is None or scheme is None):
        return False
    if scheme is None:
        raise module.error(signs[0], "is quantized, but config.json has no quantization_config")
    if is_float:
        raise module.error(signs[0], "stands beside a weight that is not quantized")
    values = next((part for part in scheme.values if part in module), None)
    known = {values, *scheme.tables, *_ACTIVATION_TABLES, "bias"}
    if strays := sorted(module.headers.keys() - known):
        raise module.error(strays[0], f"is no tensor of the {scheme.name} scheme")
    if values is None:
        raise module.error(scheme.values[0], "is missing")
    return True
