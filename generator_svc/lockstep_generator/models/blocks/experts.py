"""A mixture of experts: each row takes a few of many gated MLPs, and maybe one that all share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep_generator.kernels.matrix import Activation
from lockstep_generator.kernels.routing import Router, Routing
from lockstep_generator.models.blocks.base import BlockContext, Buffer, FeedForward, Workspace
from lockstep_generator.models.blocks.mlp import MlpConfig
from lockstep_generator.models.blocks.residual import ResidualConnection
from lockstep_generator.models.expert_weights import ExpertNames, ExpertReader
from lockstep_generator.models.shard import WHOLE

_QWEN_NAMES = ExpertNames()


@dataclass(frozen=True)
class ExpertsConfig:
    router: Router
    intermediate_size: int
    activation: Activation = "silu"
    shared: MlpConfig | None = None  # It has no norm of its own.
    # The weights' names within a layer. A part with no name is one that the model lacks.
    norm: str = "post_attention_layernorm"
    names: ExpertNames = _QWEN_NAMES
    choice_bias: str | None = None
    shared_gate: str | None = None

    def splits(self, size: int) -> bool:
        return size <= self.intermediate_size

    def lora_parameters_a_rank(self, hidden_size: int) -> int:
        """Only the shared expert takes adapters."""
        gate = hidden_size + 1 if self.shared_gate else 0
        return self.shared.lora_parameters_a_rank(hidden_size) + gate if self.shared else 0

    def load(self, context: BlockContext) -> "Experts":
        return Experts(self, context)


class Experts(FeedForward):
    """Every rank routes, and computes its share of every expert's outputs."""

    def __init__(self, config: ExpertsConfig, context: BlockContext) -> None:
        self._kernels, self._router, self._residual = (
            context.kernels,
            config.router,
            context.residual,
        )
        weights, hidden, chosen = context.weights, context.hidden_size, config.router.chosen
        reader = ExpertReader(weights, config.names, config.router.experts)
        self._connection = ResidualConnection(context, config.norm, None)
        self._inner, outputs = (
            context.shard.split(config.intermediate_size),
            self._connection.outputs,
        )

        self._scores, self._bias = reader.router(hidden), None
        if config.choice_bias:
            self._bias = weights.dense(config.choice_bias, config.router.experts)
        self._up = reader.gate_and_up(self._inner, hidden, config.activation)
        self._down = reader.down(outputs, config.intermediate_size)
        self._shared = config.shared.load(context) if config.shared else None
        self._shared_gate = None
        if config.shared_gate:
            self._shared_gate = weights.linear(config.shared_gate, WHOLE.split(1), hidden)

        words, device = config.router.group_words, context.kernels.device
        self._groups = torch.zeros(words, dtype=torch.int32, device=device)
        self._routed, self._columns = (
            context.routed,
            slice(context.routed_at, context.routed_at + chosen),
        )
        self._logits = Buffer("router logits", config.router.experts, torch.float32)
        self._weights = Buffer("expert weights", chosen, torch.float32)
        self._places = Buffer("places", chosen, torch.int32)
        self._sources = Buffer("sources", chosen, torch.int32)
        self._activated = Buffer("activated", config.intermediate_size, context.dtype, chosen)
        self._results = Buffer("expert results", outputs.own_width, torch.float32, chosen)
        self._gate = Buffer("shared gate", 1, torch.float32)
        self.buffers = (
            *(*self._connection.buffers, self._routed, self._logits, self._weights, self._places),
            *(self._sources, self._activated, self._results, self._gate),
            *(self._shared.buffers if self._shared else ()),
        )

    def read(self, work: Workspace) -> Tensor:
        return self._connection.read(work)

    def finish(self, x: Tensor, work: Workspace) -> None:
        kernels, activated, results = self._kernels, work[self._activated], work[self._results]
        order = work[self._places].view(-1), work[self._sources].view(-1), self._groups
        routing = Routing(work[self._routed][:, self._columns], work[self._weights], *order)
        kernels.linear(x, self._scores, work[self._logits])
        kernels.route(work[self._logits], self._router, self._bias, routing)
        kernels.expert_linear(x, self._up, routing, self._inner.of(activated), by_row=True)
        self._inner.gather(activated)
        kernels.expert_linear(activated, self._down, routing, results)
        kernels.combine(results, routing, self._connection.outputs.of(work[self._residual]))
        if self._shared is None:
            self._connection.outputs.gather(work[self._residual])
        elif self._shared_gate is None:
            self._shared.finish(x, work)
        else:
            self._shared_gate.write(x, work[self._gate], work.adapters)
            self._shared.finish(x, work, work[self._gate])
