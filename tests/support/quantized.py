"""Random weights in each quantized form that the kernels take."""

import torch

from lockstep_generator.kernels.sources import Encoding
from lockstep_generator.startup.self_test import quantized

_K_QUANT = {"block": 256, "scale_dtype": torch.float16}
_ASYMMETRIC = {"signed": False, "has_offsets": True}
# By the format that has it.
FORMS = {
    "q8_0": Encoding(8, 32, torch.float16),
    "q4_0": Encoding(4, 32, torch.float16),
    "q5_0": Encoding(5, 32, torch.float16),
    "q4_k": Encoding(4, group=32, **_K_QUANT, **_ASYMMETRIC),
    "q5_k": Encoding(5, group=32, **_K_QUANT, **_ASYMMETRIC),
    "q6_k": Encoding(6, group=16, **_K_QUANT),
    "awq": Encoding(4, 128, **_ASYMMETRIC),
    "gptq_act_order": Encoding(4, 128, is_reordered=True, **_ASYMMETRIC),
    "int8_channel": Encoding(8, 2**30, has_offsets=True),
    "fp8_block": Encoding(8, 128, is_float8=True),
}


def random_source(form, outputs, inputs, seed=0):
    """K-quants need a multiple of 256 inputs."""
    generator = torch.Generator().manual_seed(seed)
    return quantized.random_source(FORMS[form], outputs, inputs, generator)
