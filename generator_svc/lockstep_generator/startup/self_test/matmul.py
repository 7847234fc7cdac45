"""Trials of each variant of the matmul kernel that a model uses."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn.functional import gelu, silu

from lockstep_generator.kernels.interface import Activation
from lockstep_generator.kernels.sources import Dense
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.startup.self_test.inputs import Inputs
from lockstep_generator.startup.self_test.trial import Trial

_OUTPUTS = 80
_DEPTHS = (128, 1024)  # On a GPU, the deeper matrix takes split-K.


class _Variant(NamedTuple):
    biased: bool = False
    activation: Activation | None = None
    gated: bool = False
    float32: bool = False  # Whether it writes that, whatever the model's dtype.
    add: bool = False
    outputs: int = _OUTPUTS


def linear(make: Inputs) -> Iterator[Trial]:
    variants = dict.fromkeys([*_layer_variants(make.config), _logits_variant(make.config)])
    for inputs in _DEPTHS:
        for variant in variants:
            yield _trial(make, variant, inputs)


def _layer_variants(config: ModelConfig) -> Iterator[_Variant]:
    for layer in config.layers:
        attention, mlp = layer.mixer, layer.feed_forward
        yield _Variant(attention.qkv_bias)
        yield _Variant(attention.out_bias, float32=True, add=not attention.post_norm)
        yield _Variant(mlp.bias, mlp.activation, mlp.gated)
        yield _Variant(mlp.bias, float32=True, add=not mlp.post_norm)


def _logits_variant(config: ModelConfig) -> _Variant:
    """Triton compiles another kernel for a vocabulary that is no multiple of 16."""
    return _Variant(float32=True, outputs=_OUTPUTS + config.vocab_size % 16)


def _trial(make: Inputs, variant: _Variant, inputs: int) -> Trial:
    kernels, activation = make.kernels, variant.activation
    *sizes, rows = kernels.graph_sizes or (1, 5, 29)  # A backend picks its tile by the rows.
    values, bias = make.random(rows, inputs), make.random(variant.outputs).float()
    weight, gate = make.random(2, variant.outputs, inputs) / inputs**0.5
    expected = values.double() @ weight.double().T + variant.biased * bias + variant.add
    if activation:
        z = values.double() @ gate.double().T if variant.gated else expected
        z = silu(z) if activation == "silu" else gelu(z, approximate="tanh")
        expected = expected * z if variant.gated else z
    matrix = kernels.pack(
        Dense(weight),
        gate=Dense(gate) if variant.gated else None,
        bias=bias if variant.biased else None,
        activation=activation,
    )
    x = make.activations(values)
    out = make.activations(torch.ones(expected.shape), torch.float32 if variant.float32 else None)
    return Trial(
        lambda at: kernels.linear(x[at], matrix, out[at], add=variant.add),
        [out],
        [expected],
        suffixes=tuple(sizes),
    )
