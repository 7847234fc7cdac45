"""The gated delta net: linear attention with a short convolution, and a state of a fixed size."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lockstep_generator.kernels.interface import Rows, Slots
from lockstep_generator.kernels.recurrence import MOST_TAPS, SPARE, DeltaShape, DeltaWeights
from lockstep_generator.models.blocks.base import (
    BlockContext,
    Buffer,
    Mixer,
    StateContext,
    Workspace,
)
from lockstep_generator.models.blocks.residual import ResidualConnection
from lockstep_generator.models.modules import Module
from lockstep_generator.models.shard import WHOLE, Shard, heads_split

_SCOPE = "linear_attn"


@dataclass(frozen=True)
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    by_key_head: bool = False  # Whether it has Qwen3-Next's two projections, or Qwen3.5's four.
    norm: str = "input_layernorm"

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError("its linear attention's heads do not form equal groups")
        if not 0 < self.taps <= MOST_TAPS:
            raise ValueError(f"a linear_conv_kernel_dim of {self.taps} is not supported")

    def shape(self, shard: Shard = WHOLE) -> DeltaShape:
        heads = (shard.split_heads(it).own_width for it in (self.key_heads, self.value_heads))
        return DeltaShape(next(heads), next(heads), self.key_dim, self.value_dim)

    def splits(self, size: int) -> bool:
        return heads_split(size, self.value_heads, self.key_heads)

    def lora_parameters_a_rank(self, hidden_size: int) -> int:
        outputs = sum(self.shape().widths) + self.value_heads * self.value_dim
        return (3 if self.by_key_head else 5) * hidden_size + outputs

    def load(self, context: BlockContext) -> "DeltaNet":
        return DeltaNet(self, context)


class DeltaNet(Mixer[Tensor]):
    def __init__(self, config: DeltaNetConfig, context: BlockContext) -> None:
        self._kernels, self._epsilon = context.kernels, context.norm.epsilon
        weights, shard = context.weights.within(f"{_SCOPE}.", transposed=False), context.shard
        self._shape, heads = config.shape(shard), shard.split_heads(config.value_heads)
        keys = shard.split_heads(config.key_heads, config.key_dim)
        self._values = values = shard.split_heads(config.value_heads, config.value_dim)
        convolved = Module.of("in_proj_qkv", keys, keys, values)
        modules = [convolved, Module.of("in_proj_z", values)]
        modules += [Module.of("in_proj_b", heads), Module.of("in_proj_a", heads)]
        if config.by_key_head:
            modules = [
                Module.of("in_proj_qkvz", keys, keys, values, values, groups=config.key_heads),
                Module.of("in_proj_ba", heads, heads, groups=config.key_heads),
            ]

        self._connection = ResidualConnection(context, config.norm, None)
        self._in = weights.fused_linear(modules, context.hidden_size)
        kernel = weights.read("conv1d.weight", convolved.outputs, 1, config.taps)[convolved.kept]
        rates = [weights.read(name, heads.width)[heads.own] for name in ("A_log", "dt_bias")]
        self._weights = DeltaWeights(
            weights.place("conv1d", pad(kernel[:, 0].T, (0, SPARE)).contiguous()),
            weights.place("A_log", torch.stack(rates, dim=1)),
            weights.dense("norm.weight", config.value_dim),
        )
        self._out = weights.linear("out_proj", self._connection.outputs, values.width)

        self.state_words = self._shape.state_words
        self._projected = Buffer("qkvzba", sum(self._shape.widths), context.dtype)
        self.mixed = Buffer("attended", values.width, context.dtype)
        self.buffers = (*self._connection.buffers, self._projected, self.mixed)

    def new_state(self, context: StateContext) -> Tensor:
        return context.states

    def mix(self, state: Tensor, slots: Slots, rows: Rows, work: Workspace) -> None:
        projected, mixed = work[self._projected], work[self.mixed]
        self._in.write(self._connection.read(work), projected, work.adapters)
        layer = self._shape, self._weights, self._epsilon
        self._kernels.delta_net(projected, *layer, state, slots, rows, self._values.of(mixed))
        self._values.gather(mixed)

    def finish(self, work: Workspace) -> None:
        self._connection.add_projection(work[self.mixed], self._out, work)
