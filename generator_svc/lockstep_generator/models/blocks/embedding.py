"""The token embedding and the LM head, which many models tie."""

from dataclasses import dataclass

from torch import Tensor

from lockstep_generator.kernels.interface import Rows, Slots
from lockstep_generator.kernels.lora import Lora
from lockstep_generator.models.blocks.base import BlockContext
from lockstep_generator.models.formats.checkpoint import Checkpoint
from lockstep_generator.models.modules import Module
from lockstep_generator.models.projection import Projection
from lockstep_generator.models.weights import first_stored


@dataclass(frozen=True)
class EmbeddingConfig:
    tied: bool = False
    scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    # The weights' names. A part with no name is one that the model lacks.
    tokens: str = "embed_tokens"
    positions: str | None = None  # Learned, and added to the token's embedding.
    head: tuple[str, ...] = ("lm_head",)  # Any of these whole names: it lies outside the root.

    def table_keys(self, checkpoint: Checkpoint, root: str) -> list[str]:
        """The embedding's and the head's, or one for both."""
        head = first_stored(checkpoint, [f"{name}.weight" for name in self.head])
        keys = [f"{root}{self.tokens}.weight", head]
        # Either name may be the one that was saved. A head that was trained apart is kept apart.
        if self.tied and not checkpoint.differ(*keys):
            return [first_stored(checkpoint, keys)]
        return keys


class Embedding:
    def __init__(
        self, config: EmbeddingConfig, context: BlockContext, vocab_size: int, context_length: int
    ) -> None:
        self._kernels, self._scale, self._cap = context.kernels, config.scale, config.logit_cap
        self._ids = ids = context.shard.split(vocab_size)
        weights, targets, width = context.weights, context.weights.targets, context.hidden_size

        keys = config.table_keys(weights.checkpoint, weights.root)
        self.is_tied, names = len(keys) == 1, [config.tokens, config.head[0]]
        uses = [names] if self.is_tied else [[name] for name in names]
        tables = [weights.table(*pair, ids, width) for pair in zip(keys, uses, strict=True)]
        self._tokens, head = tables[0], tables[-1]
        self._token_stack = targets.on_embedding(config.tokens, vocab_size, width, config.scale)
        head_stack = targets.on_matrix(head, [Module.of(config.head[0], ids)])
        self._head = Projection(self._kernels, head, head_stack)

        self._positions, self._position_stack = None, None
        if config.positions:
            self._positions = weights.dense(f"{config.positions}.weight", context_length, width)
            self._position_stack = targets.on_embedding(config.positions, context_length, width)

    def embed(self, slots: Slots, rows: Rows, out: Tensor, adapters: Tensor | None) -> None:
        options = self._scale, self._positions, self._ids.own.start
        self._kernels.embed(self._tokens, slots, rows, out, *options)
        self._ids.shard.merge(out)
        for stack, by_position in ((self._token_stack, False), (self._position_stack, True)):
            if stack and adapters is not None:
                self._kernels.embed_lora(Lora(stack, adapters), slots, rows, out, by_position)

    def logits(self, x: Tensor, out: Tensor, adapters: Tensor | None) -> None:
        self._head.write(x, self._ids.of(out), adapters)
        self._ids.gather(out)
        if self._cap:
            self._kernels.soft_cap(out, self._cap)
