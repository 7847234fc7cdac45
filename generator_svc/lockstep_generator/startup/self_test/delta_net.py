"""Trials of the gated delta net."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu, softplus

from lockstep_generator.kernels.recurrence import L2_EPSILON, RING, SPARE, DeltaShape, DeltaWeights
from lockstep_generator.models.blocks.delta_net import DeltaNetConfig
from lockstep_generator.startup.self_test.inputs import Inputs
from lockstep_generator.startup.self_test.trial import Trial

_LENGTH = RING + 5  # The ring wraps around.
_GUESSES = 4


def delta_net(make: Inputs) -> Iterator[Trial]:
    return (_trial(make, layer) for layer in dict.fromkeys(make.config.blocks(DeltaNetConfig)))


def _trial(make: Inputs, layer: DeltaNetConfig) -> Trial:
    """The last rows are guesses, so a later batch of them replays the ones before it."""
    kernels, shape, slots, rows = make.kernels, layer.shape(), make.slots(), make.rows(_LENGTH)
    slots.known.fill_(_LENGTH - _GUESSES)
    values, own = make.random(_LENGTH, sum(shape.widths)), random_weights(make, layer)
    weights = DeltaWeights(*(it.to(kernels.device) for it in own))
    x, out = make.activations(values), make.activations(torch.zeros(_LENGTH, shape.widths[2]))
    states = torch.full(
        (1, shape.state_words), torch.nan, dtype=torch.float32, device=kernels.device
    )

    def run(at: slice) -> None:
        kernels.delta_net(x[at], shape, weights, 1e-5, states, slots, rows[at], out[at])

    trial = Trial(run, [out], [by_torch(values, shape, own, 1e-5)])
    return replace(trial, prefixes=(1, 6), suffixes=(1, _GUESSES))


def random_weights(make: Inputs, layer: DeltaNetConfig) -> DeltaWeights:
    channels = sum(layer.shape().widths[:3]) + SPARE
    shapes = (layer.taps, channels), (layer.value_heads, 2), (layer.value_dim,)
    convolution, rates, norm = (make.random(*shape).float() for shape in shapes)
    return DeltaWeights(convolution / 2, rates - 1, 1 + norm / 4)


def by_torch(projected: Tensor, shape: DeltaShape, weights: DeltaWeights, epsilon: float) -> Tensor:
    """For one sequence, from its start."""
    length, heads, widths = len(projected), shape.value_heads, shape.widths
    qkv, z, b, a = projected.float().split_with_sizes([sum(widths[:3]), *widths[3:]], 1)
    kernel = weights.convolution[:, :-SPARE].T[:, None]
    convolved = silu(conv1d(pad(qkv.T, (kernel.shape[2] - 1, 0)), kernel, groups=len(kernel))).T
    q, k, v = convolved.split_with_sizes(widths[:3], 1)
    q, k = (it.reshape(length, shape.key_heads, -1) for it in (q, k))
    q, k = (it * (it.square().sum(2, keepdim=True) + L2_EPSILON).rsqrt() for it in (q, k))
    q, k = (it.repeat_interleave(heads // shape.key_heads, 1) for it in (q, k))
    decays = (-weights.rates[:, 0].exp() * softplus(a + weights.rates[:, 1])).exp()
    state, read = torch.zeros(heads, shape.key_dim, shape.value_dim), []
    for at, value in enumerate(v.reshape(length, heads, -1)):
        state = state * decays[at, :, None, None]
        delta = (value - (k[at, :, :, None] * state).sum(1)) * b[at, :, None].sigmoid()
        state = state + k[at, :, :, None] * delta[:, None]
        read.append((q[at, :, :, None] * state).sum(1) * shape.key_dim**-0.5)
    normed = torch.rms_norm(torch.stack(read), (shape.value_dim,), weights.norm, epsilon)
    return normed.flatten(1) * silu(z)
