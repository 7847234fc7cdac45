"""The dense MLP, gated or not."""

from dataclasses import dataclass

from lockstep_generator.kernels.interface import Activation
from lockstep_generator.models.blocks.base import BlockContext, Buffer, FeedForward, Workspace
from lockstep_generator.models.blocks.residual import ResidualConnection


@dataclass(frozen=True)
class MlpConfig:
    intermediate_size: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    # The weights' names within a layer. A part with no name is one that the model lacks.
    norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    post_norm: str | None = None

    def __post_init__(self) -> None:
        if self.gated and self.bias:
            raise ValueError("a gated MLP with biases is not supported")

    def lora_parameters_a_rank(self, hidden_size: int) -> int:
        return (2 + self.gated) * (hidden_size + self.intermediate_size)

    def load(self, context: BlockContext) -> "Mlp":
        return Mlp(self, context)


class Mlp(FeedForward):
    def __init__(self, config: MlpConfig, context: BlockContext) -> None:
        weights, hidden, inner = context.weights, context.hidden_size, config.intermediate_size

        self._connection = ResidualConnection(context, config.norm, config.post_norm)
        if config.gated:
            self._up = weights.gated_linear(config.gate_up, inner, hidden, config.activation)
        else:
            (name,) = config.gate_up
            self._up = weights.linear(name, inner, hidden, config.bias, config.activation)
        self._down = weights.linear(config.down, hidden, inner, config.bias)

        self._activated = Buffer("activated", inner, context.dtype)
        self.buffers = (*self._connection.buffers, self._activated)

    def forward(self, work: Workspace) -> None:
        activated = work[self._activated]
        self._up.write(self._connection.read(work), activated, work.adapters)
        self._connection.add_projection(activated, self._down, work)
