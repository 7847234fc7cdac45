"""The token embedding and the LM head, which many models tie."""

from dataclasses import dataclass

from torch import Tensor

from lockstep_generator.kernels.interface import Rows, Slots
from lockstep_generator.models.blocks.base import BlockContext
from lockstep_generator.models.weights import first_stored


@dataclass(frozen=True)
class EmbeddingConfig:
    tied: bool = False
    scale: float = 1.0
    # The weights' names. A part with no name is one that the model lacks.
    tokens: str = "embed_tokens"
    positions: str | None = None  # Learned, and added to the token's embedding.
    head: tuple[str, ...] = ("lm_head",)  # Any of these whole names: it lies outside the root.


class Embedding:
    def __init__(
        self, config: EmbeddingConfig, context: BlockContext, vocab_size: int, context_length: int
    ) -> None:
        self._kernels, self._scale = context.kernels, config.scale
        weights, checkpoint = context.weights, context.weights.checkpoint

        head = first_stored(checkpoint, [f"{name}.weight" for name in config.head])
        keys = [f"{weights.prefix}{config.tokens}.weight", head]
        # Either name may be the one that was saved. A head that was trained apart is kept apart.
        if config.tied and not checkpoint.differ(*keys):
            keys = [first_stored(checkpoint, keys)]
        tables = [weights.table(key, vocab_size, context.hidden_size) for key in keys]
        self._tokens, self._head = tables[0], tables[-1]

        self._positions = None
        if config.positions:
            shape = context_length, context.hidden_size
            self._positions = weights.dense(f"{config.positions}.weight", *shape)

    def embed(self, slots: Slots, rows: Rows, out: Tensor) -> None:
        self._kernels.embed(self._tokens, slots, rows, out, self._scale, self._positions)

    def logits(self, x: Tensor, out: Tensor) -> None:
        self._kernels.linear(x, self._head, out)
