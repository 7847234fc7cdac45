"""Grouped-query attention with rotary positions, over a paged KV cache."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep_generator.kernels.interface import (
    AttentionOptions,
    HeadNorms,
    Kernels,
    KVCache,
    Rows,
    Slots,
)
from lockstep_generator.models.blocks.base import (
    BlockContext,
    Buffer,
    Mixer,
    StateContext,
    Workspace,
)
from lockstep_generator.models.blocks.residual import ResidualConnection
from lockstep_generator.models.modules import Module
from lockstep_generator.models.shard import Shard, Split, heads_split


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    rotary_table: int = 0  # Which of the model's `rotary_frequencies`.
    score_scale: float | None = None  # In place of 1/√head_dim.
    scale_by_depth: bool = False  # Whether the nth layer also divides its scores by n.
    score_cap: float | None = None
    float32: bool = False  # Whether its queries, keys and values are, in a model of any dtype.
    gated: bool = False  # Whether each head of queries is stored with a gate for its result.
    qkv_by_head: bool = False  # Whether one stored projection has each head's q, k and v in turn.
    qkv_bias: bool = False
    out_bias: bool = False
    # The weights' names within a layer. A part with no name is one that the model lacks.
    norm: str | None = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, ...] = ()  # Of the queries and of the keys.
    whole_norms: tuple[str, ...] = ()  # The same, but over all heads at once.
    sinks: str | None = None
    out: str = "self_attn.o_proj"
    post_norm: str | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise ValueError("its heads do not form equal groups of an even size")

    def scale(self, layer_index: int) -> float:
        scale: float = self.score_scale or self.head_dim**-0.5
        return scale / (layer_index + 1) if self.scale_by_depth else scale

    def cache_bytes_a_token(self, kernels: Kernels, dtype: torch.dtype, shard: Shard) -> int:
        keys = shard.split_heads(self.kv_heads, self.head_dim).own_width
        return 2 * keys * kernels.cache_dtype(self.qkv_dtype(dtype)).itemsize

    def qkv_dtype(self, model: torch.dtype) -> torch.dtype:
        return torch.float32 if self.float32 else model

    def splits(self, size: int) -> bool:
        return heads_split(size, self.heads, self.kv_heads)

    def lora_parameters_a_rank(self, hidden_size: int) -> int:
        """The inputs and the outputs of all its projections."""
        heads = (2 + self.gated) * self.heads + 2 * self.kv_heads
        return (len(self.qkv) + 1) * hidden_size + heads * self.head_dim

    def load(self, context: BlockContext) -> "Attention":
        return Attention(self, context)


class AttentionState(NamedTuple):
    cache: KVCache
    rotary: Tensor
    has_window_pages: bool


class _WholeNorm:
    """An RMS norm over all heads. Ranks gather their heads for it, so that it is one sum."""

    def __init__(self, context: BlockContext, name: str, heads: Split) -> None:
        self._kernels, self._heads = context.kernels, heads
        self._norm, self._whole = context.read_norm(name, heads.width), None
        if heads.shard.size > 1:
            self._whole = Buffer("all heads", heads.width, context.dtype)
        self.buffers = (self._whole,) if self._whole else ()

    def apply(self, x: Tensor, work: Workspace) -> None:
        if self._whole is None:
            self._norm.write(x, x)
            return
        whole = work[self._whole]
        self._kernels.enqueue(partial(self._heads.of(whole).copy_, x))
        self._heads.gather(whole)
        self._norm.write(whole, whole)
        self._kernels.enqueue(partial(x.copy_, self._heads.of(whole)))


class Attention(Mixer[AttentionState]):
    def __init__(self, config: AttentionConfig, context: BlockContext) -> None:
        self._config, self._kernels = config, context.kernels
        self._dtype = config.qkv_dtype(context.dtype)
        weights, hidden, shard = context.weights, context.hidden_size, context.shard
        self._queries = queries = shard.split_heads(config.heads, config.head_dim)
        self._keys = keys = shard.split_heads(config.kv_heads, config.head_dim)

        self._options = _read_options(config, context)
        pairs = zip(config.whole_norms, (queries, keys), strict=False)
        self._whole_norms = [_WholeNorm(context, *pair) for pair in pairs]
        self._connection = ResidualConnection(context, config.norm, config.post_norm)
        self._qkv = weights.fused_linear(_modules(config, queries, keys), hidden, config.qkv_bias)
        outputs = self._connection.outputs
        self._out = weights.linear(config.out, outputs, queries.width, config.out_bias)

        self._gates = config.gated * queries.own_width  # They lie before the queries.
        width = self._gates + queries.own_width + 2 * keys.own_width
        self._projected = Buffer("qkv", width, self._dtype)
        self.mixed = Buffer("attended", queries.width, context.dtype)
        norming = (buffer for norm in self._whole_norms for buffer in norm.buffers)
        self.buffers = (*self._connection.buffers, self._projected, self.mixed, *norming)

    def new_state(self, context: StateContext) -> AttentionState:
        config, dtype = self._config, self._kernels.cache_dtype(self._dtype)
        window_pages = context.window_pages if config.window else None
        sizes = window_pages or context.pages, self._keys.own_width // config.head_dim
        cache = self._kernels.new_cache(*sizes, config.head_dim, dtype)
        return AttentionState(cache, context.rotary_tables[config.rotary_table], bool(window_pages))

    def mix(self, state: AttentionState, slots: Slots, rows: Rows, work: Workspace) -> None:
        projected, out = work[self._projected], self._queries.of(work[self.mixed])
        self._qkv.write(self._connection.read(work), projected, work.adapters)
        qkv = projected[:, self._gates :] if self._gates else projected
        if self._whole_norms:
            parts = qkv.split_with_sizes([out.shape[1], *[self._keys.own_width] * 2], dim=1)
            for norm, part in zip(self._whole_norms, parts, strict=False):
                norm.apply(part, work)
        if state.has_window_pages:
            slots = slots._replace(pages=slots.window_pages)
        self._kernels.attention(qkv, state.rotary, state.cache, slots, rows, out, self._options)
        if self._gates:
            self._kernels.sigmoid_gate(out, projected[:, : self._gates])
        self._queries.gather(work[self.mixed])

    def finish(self, work: Workspace) -> None:
        self._connection.add_projection(work[self.mixed], self._out, work)


def _read_options(config: AttentionConfig, context: BlockContext) -> AttentionOptions:
    weights, norm, norms, sinks = context.weights, context.norm, None, None
    if names := config.head_norms:
        both = torch.stack([norm.read_weight(weights, name, config.head_dim) for name in names])
        norms = HeadNorms(weights.place(names[0], both), norm.epsilon)
    if config.sinks:
        own = context.shard.split_heads(config.heads).own
        sinks = weights.place(config.sinks, weights.read(config.sinks, config.heads)[own])
    scale, heads = config.scale(context.layer_index), (config.heads, config.kv_heads)
    return AttentionOptions(config.window, scale, norms, config.score_cap, sinks, heads)


def _modules(config: AttentionConfig, queries: Split, keys: Split) -> list[Module]:
    if len(config.qkv) == 1:
        groups = config.kv_heads if config.qkv_by_head else 1
        return [Module.of(config.qkv[0], queries, keys, keys, groups=groups)]
    query, key, value = config.qkv
    first = Module.of(query, *[queries] * (1 + config.gated), groups=config.heads, reverse=True)
    return [first, Module.of(key, keys), Module.of(value, keys)]
