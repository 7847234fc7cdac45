"""The dense MLP, gated or not."""

from dataclasses import dataclass

from torch import Tensor

from lockstep_generator.kernels.matrix import Activation
from lockstep_generator.models.blocks.base import BlockContext, Buffer, FeedForward, Workspace
from lockstep_generator.models.blocks.residual import ResidualConnection


@dataclass(frozen=True)
class MlpConfig:
    intermediate_size: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    # The weights' names within a layer. A part with no name is one that the model lacks.
    norm: str | None = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    post_norm: str | None = None

    def lora_parameters_a_rank(self, hidden_size: int) -> int:
        return (2 + self.gated) * (hidden_size + self.intermediate_size)

    def splits(self, size: int) -> bool:
        """Whether so many ranks can share it."""
        return size <= self.intermediate_size

    def load(self, context: BlockContext) -> "Mlp":
        return Mlp(self, context)


class Mlp(FeedForward):
    def __init__(self, config: MlpConfig, context: BlockContext) -> None:
        weights, hidden, inner = context.weights, context.hidden_size, config.intermediate_size
        self._inner, finish = context.shard.split(inner), (config.bias, config.activation)

        self._connection = ResidualConnection(context, config.norm, config.post_norm)
        if config.gated:
            self._up = weights.gated_linear(config.gate_up, self._inner, hidden, *finish)
        else:
            self._up = weights.linear(config.gate_up[0], self._inner, hidden, *finish)
        self._down = weights.linear(config.down, self._connection.outputs, inner, config.bias)

        self._kernels = context.kernels
        self._activated = Buffer("activated", inner, context.dtype)
        self.buffers = (*self._connection.buffers, self._activated)

    def read(self, work: Workspace) -> Tensor:
        return self._connection.read(work)

    def finish(self, x: Tensor, work: Workspace, gate: Tensor | None = None) -> None:
        """The result is multiplied by the sigmoid of any `gate`, which has one column."""
        activated = work[self._activated]
        self._up.write(x, self._inner.of(activated), work.adapters)
        self._inner.gather(activated)
        if gate is not None:
            self._kernels.sigmoid_gate(activated, gate)
        self._connection.add_projection(activated, self._down, work)
