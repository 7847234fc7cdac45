"""Trials of the attention kernel, for each kind of layer that a model has."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lockstep_generator.data.slots import pages_for
from lockstep_generator.kernels.interface import AttentionOptions, HeadNorms
from lockstep_generator.models.blocks.attention import AttentionConfig
from lockstep_generator.models.rotary import rotary_table
from lockstep_generator.startup.self_test.inputs import LENGTH, Inputs
from lockstep_generator.startup.self_test.trial import FEW, Trial

_WINDOW = 100  # A longer one is cut to this, so that it hides something.
_CAP = 1.5  # And a higher cap to this.
_PREFIXES = (5, 37)  # Primes, so that one of them ends inside a tile of queries of any size.


def attention(make: Inputs) -> Iterator[Trial]:
    layers = dict.fromkeys(make.config.blocks(AttentionConfig))
    for layer in layers:
        cut = replace(layer, window=layer.window and min(layer.window, _WINDOW))
        yield suffix_trial(make, cut)
        yield _prefix_trial(make, cut)
        if cut != layer and all(each.window for each in layers):
            yield suffix_trial(make, layer)  # No other trial would see enough keys to split them.


def suffix_trial(make: Inputs, layer: AttentionConfig) -> Trial:
    """A long prefill against torch, and against its last rows as a decode step runs them."""
    qkv = make.random(LENGTH, layer.heads + 2 * layer.kv_heads, layer.head_dim)
    qkv[:, -layer.kv_heads :] *= 8  # So that the values' averages dwarf the tolerance.
    return replace(_trial(make, layer, qkv), suffixes=(1, 9))


def _prefix_trial(make: Inputs, layer: AttentionConfig) -> Trial:
    """A row must get the same bits whether or not later rows share its tile.

    A GPU's tile multiplies those rows' values by a weight of zero, and the kernel relies on that
    to leave a sum as it is. They are far larger here, so that any trace outlasts rounding.
    """
    qkv = make.random(_PREFIXES[-1] + FEW, layer.heads + 2 * layer.kv_heads, layer.head_dim)
    qkv[_PREFIXES[-1] :, -layer.kv_heads :] *= 2**12
    return replace(_trial(make, layer, qkv), expected=[], suffixes=(), prefixes=_PREFIXES)


def _trial(make: Inputs, layer: AttentionConfig, values: Tensor) -> Trial:
    kernels, slots, rows = make.kernels, make.slots(), make.rows(len(values))
    # Sharper scores than the usual would magnify the cache's rounding past the tolerance.
    scale = min(layer.scale(0), layer.head_dim**-0.5)
    angles = rotary_table(make.config.rotary_frequencies[layer.rotary_table], LENGTH)
    gains = 0.8 + make.random(2, layer.head_dim).float() / 4 if layer.head_norms else None
    norms = None if gains is None else HeadNorms(gains.to(kernels.device), 1e-5)
    sinks = 3 + make.random(layer.heads).float() if layer.sinks else None
    cap = layer.score_cap and min(layer.score_cap, _CAP)
    on_device = None if sinks is None else sinks.to(kernels.device)
    options = AttentionOptions(layer.window, scale, norms, cap, on_device)
    dtype = kernels.cache_dtype(layer.qkv_dtype(make.dtype))
    cache = kernels.new_cache(pages_for(LENGTH), layer.kv_heads, layer.head_dim, dtype)
    for half in (cache.keys, cache.values):
        half.fill_(torch.nan)
    qkv, rotary = (
        make.activations(values.flatten(1), layer.qkv_dtype(make.dtype)),
        angles.to(kernels.device),
    )
    out = make.activations(torch.zeros(len(rows), layer.heads * layer.head_dim))

    def run(at: slice) -> None:
        kernels.attention(qkv[at], rotary, cache, slots, rows[at], out[at], options)

    return Trial(run, [out, qkv], [_last_rows_by_torch(layer, values, angles, options)])


def _last_rows_by_torch(
    layer: AttentionConfig, qkv: Tensor, angles: Tensor, options: AttentionOptions
) -> Tensor:
    length, heads = len(qkv), [layer.heads, layer.kv_heads, layer.kv_heads]
    cos, sin = angles[:length].chunk(2, dim=1)

    def rotated(x: Tensor) -> Tensor:
        a, b = x[..., : angles.shape[1]].chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., angles.shape[1] :]], dim=-1)

    q, k, v = qkv.float().transpose(0, 1).split_with_sizes(heads)
    if options.norms:
        gains = options.norms.weights.cpu()
        q, k = (torch.rms_norm(x, (layer.head_dim,), gains[i], 1e-5) for i, x in enumerate((q, k)))
    seen = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (layer.window or length))
    k, v = (it.repeat_interleave(layer.heads // layer.kv_heads, 0) for it in (rotated(k), v))
    scores = rotated(q)[:, -FEW:] @ k.mT * (options.scale or 1)
    if options.cap:
        scores = options.cap * (scores / options.cap).tanh()
    weights = scores.exp() * seen[-FEW:]
    sinks = 0 if options.sinks is None else options.sinks.cpu().exp()[:, None, None]
    return (weights @ v / (weights.sum(-1, keepdim=True) + sinks)).transpose(0, 1).flatten(1)
