"""Trials of each variant of the matmul kernel that a model uses."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from lockstep_generator.kernels.matrix import CLAMP, CLAMPED_SLOPE, Activation, Matrix
from lockstep_generator.kernels.sources import Dense, WeightSource, dequantized
from lockstep_generator.models.blocks.attention import AttentionConfig
from lockstep_generator.models.blocks.experts import ExpertsConfig
from lockstep_generator.models.blocks.mlp import MlpConfig
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.startup.self_test.inputs import Inputs
from lockstep_generator.startup.self_test.quantized import exact_activations, random_source
from lockstep_generator.startup.self_test.trial import Trial

_OUTPUTS = 80
_DEPTHS = (128, 1024)  # On a GPU, the deeper matrix takes split-K.
_ACTIVATIONS: Mapping[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": silu,
    "gelu": partial(gelu, approximate="tanh"),
    "erf_gelu": gelu,
    "clamped": lambda x: x * torch.sigmoid(CLAMPED_SLOPE * x),
}


class Variant(NamedTuple):
    biased: bool = False
    activation: Activation | None = None
    gated: bool = False
    float32: bool = False  # Whether it writes that, whatever the model's dtype.
    add: bool = False
    outputs: int = _OUTPUTS

    def finished(self, sums: Tensor, bias: Tensor) -> Tensor:
        """What the kernel writes over ones. With a gate, the gate's sums are the first columns."""
        if not self.gated:
            return _ACTIVATIONS[self.activation](sums + self.biased * bias + self.add)
        gate, up = (sums + self.biased * bias).chunk(2, dim=1)
        if self.activation == "clamped":
            gate, up = gate.clamp(max=CLAMP), up.clamp(-CLAMP, CLAMP) + 1
        return _ACTIVATIONS[self.activation](gate) * up


class Matmul(NamedTuple):
    """One call's tensors on the device, and on the host what its result is checked by."""

    variant: Variant
    x: Tensor
    matrix: Matrix
    out: Tensor
    sums: Tensor  # float64
    bias: Tensor


def linear(make: Inputs) -> Iterator[Trial]:
    return (_trial(make, call) for call in matmuls(make))


def matmuls(make: Inputs) -> Iterator[Matmul]:
    variants = dict.fromkeys([*_layer_variants(make.config), _logits_variant(make.config)])
    rows = batch_sizes(make)[-1]
    for inputs in _DEPTHS:
        for variant in variants:
            weights = make.random(2, variant.outputs, inputs) / inputs**0.5
            yield _matmul(make, variant, make.random(rows, inputs), *map(Dense, weights))
    for encoding in sorted(make.encodings, key=str):
        for variant in variants:
            shape = variant.outputs, _DEPTHS[-1]
            weight, gate = (random_source(encoding, *shape, make.generator) for _ in range(2))
            values = exact_activations(rows, weight, make.generator)
            yield _matmul(make, variant, values, weight, gate)


def batch_sizes(make: Inputs) -> tuple[int, ...]:
    """A backend picks its tile by the rows."""
    return make.kernels.graph_sizes or (1, 5, 29)


def _layer_variants(config: ModelConfig) -> Iterator[Variant]:
    for attention in config.blocks(AttentionConfig):
        yield Variant(attention.qkv_bias, float32=attention.float32)
        yield Variant(attention.out_bias, float32=True, add=not attention.post_norm)
    for mlp in config.blocks(MlpConfig):
        yield Variant(mlp.bias, mlp.activation, mlp.gated)
        yield Variant(mlp.bias, float32=True, add=not mlp.post_norm)
    for experts in config.blocks(ExpertsConfig):
        yield Variant(experts.names.interleaved, float32=True)  # The router.
    if config.is_recurrent:
        yield from (Variant(), Variant(float32=True, add=True))


def _logits_variant(config: ModelConfig) -> Variant:
    """Triton compiles another kernel for a vocabulary that is no multiple of 16."""
    return Variant(float32=True, outputs=_OUTPUTS + config.vocab_size % 16)


def _matmul(
    make: Inputs, variant: Variant, values: Tensor, weight: WeightSource, gate: WeightSource
) -> Matmul:
    bias = make.random(variant.outputs * (1 + variant.gated)).float()
    matrix = make.kernels.pack(
        weight,
        gate=gate if variant.gated else None,
        bias=bias if variant.biased else None,
        activation=variant.activation,
    )
    weights = torch.cat([dequantized(it) for it in ((gate, weight) if variant.gated else [weight])])
    ones = torch.ones(len(values), variant.outputs)
    out = make.activations(ones, torch.float32 if variant.float32 else None)
    sums = values.double() @ weights.double().T
    return Matmul(variant, make.activations(values), matrix, out, sums, bias)


def _trial(make: Inputs, call: Matmul) -> Trial:
    variant, x, matrix, out, sums, bias = call
    return Trial(
        lambda at: make.kernels.linear(x[at], matrix, out[at], add=variant.add),
        [out],
        [variant.finished(sums, bias)],
        suffixes=batch_sizes(make)[:-1],
    )
