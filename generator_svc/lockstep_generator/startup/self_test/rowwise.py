"""Trials of the kernels that copy or normalize rows."""

from collections.abc import Iterator

import torch

from lockstep_generator.kernels.sources import Dense
from lockstep_generator.startup.self_test.inputs import Inputs
from lockstep_generator.startup.self_test.trial import FEW, Trial


def embed(make: Inputs) -> Iterator[Trial]:
    kernels, embedding = make.kernels, make.config.embedding
    weight, slots, rows = make.random(16, make.config.hidden_size), make.slots(), make.rows(FEW)
    table, expected = kernels.pack(Dense(weight)), weight[:FEW].float() * embedding.scale
    learned = None
    if embedding.positions:
        learned = make.random(*expected.shape).float().to(kernels.device)
        expected += learned.cpu()
    out = make.activations(torch.zeros(expected.shape), torch.float32)
    yield Trial(
        lambda at: kernels.embed(table, slots, rows[at], out[at], embedding.scale, learned),
        [out],
        [expected],
    )


def pick(make: Inputs) -> Iterator[Trial]:
    """From the residual, and from the last attention's results."""
    last = make.config.layers[-1].mixer
    yield _pick(make, make.config.hidden_size, torch.float32)
    yield _pick(make, last.heads * last.head_dim, make.dtype)


def _pick(make: Inputs, width: int, dtype: torch.dtype) -> Trial:
    values, picks = make.random(FEW, width), make.integers(range(FEW)[::-1])
    x, out = make.activations(values, dtype), make.activations(torch.zeros(FEW, width), dtype)
    return Trial(lambda at: make.kernels.pick(x, picks[at], out[at]), [out], [values.flip(0)])


def rms_norm(make: Inputs) -> Iterator[Trial]:
    kernels, config, width = make.kernels, make.config, make.config.hidden_size
    if config.norm.layer_norm:
        return
    values, scales = make.random(FEW, width).float(), make.random(width).float()
    x, weight = make.activations(values, torch.float32), scales.to(kernels.device)
    out = make.activations(torch.zeros(FEW, width))
    expected = torch.rms_norm(values, (width,), scales, 1e-5)
    yield Trial(lambda at: kernels.rms_norm(x[at], weight, 1e-5, out[at]), [out], [expected])
    if any(layer.mixer.post_norm or layer.feed_forward.post_norm for layer in config.layers):
        onto = make.activations(torch.ones(FEW, width), torch.float32)
        yield Trial(
            lambda at: kernels.rms_norm(x[at], weight, 1e-5, onto[at], add=True),
            [onto],
            [expected + 1],
        )


def layer_norm(make: Inputs) -> Iterator[Trial]:
    kernels, width = make.kernels, make.config.hidden_size
    if not make.config.norm.layer_norm:
        return
    values, both = make.random(FEW, width).float() + 1, make.random(2, width).float()
    weight, bias = (it.to(kernels.device) for it in both)
    x, out = make.activations(values, torch.float32), make.activations(torch.zeros(FEW, width))
    yield Trial(
        lambda at: kernels.layer_norm(x[at], weight, bias, 1e-5, out[at]),
        [out],
        [torch.layer_norm(values, (width,), both[0], both[1], 1e-5)],
    )
