"""Grouped-query attention with rotary positions, over a paged KV cache."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep_generator.kernels.interface import HeadNorms, Kernels, KVCache, Rows, Slots
from lockstep_generator.models.blocks.base import (
    BlockContext,
    Buffer,
    Mixer,
    StateContext,
    Workspace,
)
from lockstep_generator.models.blocks.residual import ResidualConnection


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    rotary_table: int = 0  # Which of the model's `rotary_frequencies`.
    score_scale: float | None = None  # In place of 1/√head_dim.
    scale_by_depth: bool = False  # Whether the nth layer also divides its scores by n.
    qkv_bias: bool = False
    out_bias: bool = False
    # The weights' names within a layer. A part with no name is one that the model lacks.
    norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, ...] = ()  # Of the queries and of the keys.
    out: str = "self_attn.o_proj"
    post_norm: str | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise ValueError("its heads do not form equal groups of an even size")

    def scale(self, layer_index: int) -> float:
        scale: float = self.score_scale or self.head_dim**-0.5
        return scale / (layer_index + 1) if self.scale_by_depth else scale

    def cache_bytes_a_token(self, kernels: Kernels, dtype: torch.dtype) -> int:
        return 2 * self.kv_heads * self.head_dim * kernels.cache_dtype(dtype).itemsize

    def lora_parameters_a_rank(self, hidden_size: int) -> int:
        """The inputs and the outputs of all its projections."""
        return (len(self.qkv) + 1) * hidden_size + 2 * (self.heads + self.kv_heads) * self.head_dim

    def load(self, context: BlockContext) -> "Attention":
        return Attention(self, context)


class AttentionState(NamedTuple):
    cache: KVCache
    rotary: Tensor


class Attention(Mixer[AttentionState]):
    def __init__(self, config: AttentionConfig, context: BlockContext) -> None:
        self._config, self._kernels, self._dtype = config, context.kernels, context.dtype
        self._scale = config.scale(context.layer_index)
        weights, hidden = context.weights, context.hidden_size
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

        self._head_norms = None
        if config.head_norms:
            norm, names = context.norm, config.head_norms
            both = torch.stack([norm.read_weight(weights, name, config.head_dim) for name in names])
            self._head_norms = HeadNorms(weights.place(names[0], both), norm.epsilon)
        self._connection = ResidualConnection(context, config.norm, config.post_norm)
        self._qkv = weights.fused_linear(config.qkv, [queries, keys, keys], hidden, config.qkv_bias)
        self._out = weights.linear(config.out, hidden, queries, config.out_bias)

        self._projected = Buffer("qkv", queries + 2 * keys, context.dtype)
        self.mixed = Buffer("attended", queries, context.dtype)
        self.buffers = (*self._connection.buffers, self._projected, self.mixed)

    def new_state(self, context: StateContext) -> AttentionState:
        config, dtype = self._config, self._kernels.cache_dtype(self._dtype)
        cache = self._kernels.new_cache(context.pages, config.kv_heads, config.head_dim, dtype)
        return AttentionState(cache, context.rotary_tables[config.rotary_table])

    def mix(self, state: AttentionState, slots: Slots, rows: Rows, work: Workspace) -> None:
        qkv, out = work[self._projected], work[self.mixed]
        self._qkv.write(self._connection.read(work), qkv, work.adapters)
        options = self._config.window, self._scale, self._head_norms
        self._kernels.attention(qkv, state.rotary, state.cache, slots, rows, out, *options)

    def finish(self, work: Workspace) -> None:
        self._connection.add_projection(work[self.mixed], self._out, work)
