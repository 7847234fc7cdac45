"""Tries each kernel before serving: alone, in a batch and under a graph, and against plain torch.

It takes the model's dtype and shapes, so it tries the very code that will serve.
"""

from collections.abc import Collection

import torch

from lockstep._service.hub import first_line
from lockstep._service.startup import StartupError
from lockstep_generator.kernels.interface import Kernels
from lockstep_generator.kernels.lora import NO_ADAPTERS, LoraLimits
from lockstep_generator.kernels.sources import Encoding
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.startup.self_test import (
    attention,
    delta_net,
    experts,
    lora,
    matmul,
    rowwise,
    sampling,
)
from lockstep_generator.startup.self_test.inputs import Inputs
from lockstep_generator.startup.self_test.trial import fault_in

# Each is named after a kernel, and gives those trials of it that the model calls for.
_TRIALS = (
    *(rowwise.embed, rowwise.pick, rowwise.rms_norm, rowwise.layer_norm),
    *(rowwise.sigmoid_gate, rowwise.soft_cap, matmul.linear, attention.attention),
    *(delta_net.delta_net, experts.route, experts.experts),
    *(sampling.sample, sampling.append, sampling.next_ids),
    *(sampling.scale_prompt_logits, sampling.score, lora.lora, lora.embed_lora),
)


def self_test(
    kernels: Kernels,
    config: ModelConfig,
    dtype: torch.dtype,
    encodings: Collection[Encoding] = (),
    adapters: LoraLimits = NO_ADAPTERS,
) -> None:
    """`encodings` are those of the model's quantized weights, and `adapters` its room for those."""
    inputs = Inputs(kernels, config, dtype, encodings, adapters.places > 0)
    for trials in _TRIALS:
        try:
            faults = (fault_in(trial, kernels, inputs.tolerance) for trial in trials(inputs))
            fault = next(filter(None, faults), None)
        except Exception as error:  # Compilers and drivers raise many kinds.
            fault = f"it does not run ({first_line(error)})"
        if fault:
            raise StartupError(
                f"The {trials.__name__} kernel of {kernels.name} failed its self-test: {fault}."
            )
