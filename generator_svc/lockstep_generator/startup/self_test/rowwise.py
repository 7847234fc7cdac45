"""Trials of the kernels that copy, normalize or rescale rows."""

from collections.abc import Iterator

import torch

from lockstep_generator.kernels.sources import Dense
from lockstep_generator.models.blocks.attention import AttentionConfig
from lockstep_generator.models.blocks.experts import ExpertsConfig
from lockstep_generator.models.blocks.mlp import MlpConfig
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
    """From the residual, and from the last mixer's results."""
    last = make.config.layers[-1].mixer
    width = (
        last.heads * last.head_dim if isinstance(last, AttentionConfig) else last.shape().widths[2]
    )
    yield _pick(make, make.config.hidden_size, torch.float32)
    yield _pick(make, width, make.dtype)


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
    attentions = config.blocks(AttentionConfig)
    yield Trial(lambda at: kernels.rms_norm(x[at], weight, 1e-5, out[at]), [out], [expected])
    if any(it.whole_norms for it in attentions):
        own = make.activations(values)
        yield Trial(lambda at: kernels.rms_norm(own[at], weight, 1e-5, own[at]), [own], [expected])
    if any(it.post_norm for it in attentions) or any(
        it.post_norm for it in config.blocks(MlpConfig)
    ):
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


def sigmoid_gate(make: Inputs) -> Iterator[Trial]:
    for attention in {it for it in make.config.blocks(AttentionConfig) if it.gated}:
        width = attention.heads * attention.head_dim
        yield _sigmoid_gate(make, width, make.random(FEW, width))
    for shared in {
        it.shared for it in make.config.blocks(ExpertsConfig) if it.shared and it.shared_gate
    }:
        yield _sigmoid_gate(make, shared.intermediate_size, make.random(FEW, 1).float())


def _sigmoid_gate(make: Inputs, width: int, gates: torch.Tensor) -> Trial:
    values = make.random(FEW, width)
    x, gate = make.activations(values), make.activations(gates, gates.dtype)
    expected = values.float() * gates.float().sigmoid()
    return Trial(lambda at: make.kernels.sigmoid_gate(x[at], gate[at]), [x], [expected])


def soft_cap(make: Inputs) -> Iterator[Trial]:
    if cap := make.config.embedding.logit_cap:
        values = cap * make.random(FEW, make.config.vocab_size).float()
        x = make.activations(values, torch.float32)
        yield Trial(
            lambda at: make.kernels.soft_cap(x[at], cap), [x], [cap * (values / cap).tanh()]
        )
