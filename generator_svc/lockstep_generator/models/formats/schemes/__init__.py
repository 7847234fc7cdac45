"""The quantization schemes of safetensors checkpoints, which `quantization_config` names."""

from collections.abc import Callable, Mapping
from typing import Any

from lockstep_generator.models.formats.schemes.awq import Awq
from lockstep_generator.models.formats.schemes.base import Scheme
from lockstep_generator.models.formats.schemes.compressed_tensors import CompressedTensors
from lockstep_generator.models.formats.schemes.fp8 import Fp8
from lockstep_generator.models.formats.schemes.gptq import Gptq
from lockstep_generator.models.formats.schemes.mxfp4 import Mxfp4
from lockstep_generator.models.formats.schemes.options import Options

# By `quant_method`.
_SCHEMES: Mapping[str, Callable[[Options], Scheme]] = {
    scheme.name: scheme for scheme in (Fp8, Awq, Gptq, CompressedTensors, Mxfp4)
}


def read_scheme(model: str, config: Mapping[str, Any]) -> Scheme | None:
    """From the content of config.json. An option that is not implemented is refused by name."""
    for part in (config, config.get("text_config") or {}):
        if stored := part.get("quantization_config"):
            options = Options(model, "quantization_config", stored)
            return _SCHEMES[options.choice("quant_method", *_SCHEMES)](options)
    return None
