"""Trials of each variant of the matmul kernel that a model uses."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from lockstep_generator.kernels.interface import Activation
from lockstep_generator.kernels.sources import Dense, WeightSource, dequantized
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.startup.self_test.inputs import Inputs
from lockstep_generator.startup.self_test.quantized import exact_activations, random_source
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
    rows = _batch_sizes(make)[-1]
    for inputs in _DEPTHS:
        for variant in variants:
            weights = make.random(2, variant.outputs, inputs) / inputs**0.5
            yield _trial(make, variant, make.random(rows, inputs), *map(Dense, weights))
    for encoding in sorted(make.encodings, key=str):
        for variant in variants:
            shape = variant.outputs, _DEPTHS[-1]
            weight, gate = (random_source(encoding, *shape, make.generator) for _ in range(2))
            values = exact_activations(rows, weight, make.generator)
            yield _trial(make, variant, values, weight, gate)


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


def _batch_sizes(make: Inputs) -> tuple[int, ...]:
    """A backend picks its tile by the rows."""
    return make.kernels.graph_sizes or (1, 5, 29)


def _trial(
    make: Inputs, variant: _Variant, values: Tensor, weight: WeightSource, gate: WeightSource
) -> Trial:
    kernels, activation = make.kernels, variant.activation
    bias = make.random(variant.outputs).float()
    expected = (
        values.double() @ dequantized(weight).double().T + variant.biased * bias + variant.add
    )
    if activation:
        z = values.double() @ dequantized(gate).double().T if variant.gated else expected
        z = silu(z) if activation == "silu" else gelu(z, approximate="tanh")
        expected = expected * z if variant.gated else z
    matrix = kernels.pack(
        weight,
        gate=gate if variant.gated else None,
        bias=bias if variant.biased else None,
        activation=activation,
    )
    x = make.activations(values)
    out = make.activations(torch.ones(expected.shape), torch.float32 if variant.float32 else None)
    return Trial(
        lambda at: kernels.linear(x[at], matrix, out[at], add=variant.add),
        [out],
        [expected],
        suffixes=_batch_sizes(make)[:-1],
    )
