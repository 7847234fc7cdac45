"""What a model takes on a device besides its weights, from its description alone."""

import math
from typing import NamedTuple

import torch

from lockstep_generator.kernels.interface import Kernels
from lockstep_generator.kernels.lora import LoraLimits
from lockstep_generator.models.blocks.attention import AttentionConfig
from lockstep_generator.models.blocks.delta_net import DeltaNetConfig
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.models.shard import WHOLE, Shard


class CacheSizes(NamedTuple):
    """In bytes, but for the window."""

    token: int  # Of keys and values that stay for as long as their sequence.
    sliding_token: int = 0  # Of those that are needed only within the window.
    window: int = 0  # The longest.
    state: int = 0  # Of one sequence's recurrent layers.
    draft_state: int = 0

    def with_draft(self, draft: "CacheSizes") -> "CacheSizes":
        """A draft may lag any distance behind, so it keeps all its pages."""
        token = self.token + draft.token + draft.sliding_token
        return self._replace(token=token, draft_state=draft.state)


def cache_sizes(
    kernels: Kernels, config: ModelConfig, dtype: torch.dtype, shard: Shard = WHOLE
) -> CacheSizes:
    layers = config.blocks(AttentionConfig)
    sizes = [(it.cache_bytes_a_token(kernels, dtype, shard), it.window) for it in layers]
    routing = 2 * math.prod(config.routing_shape)  # Cached with a prompt's scores, if asked for.
    return CacheSizes(
        token=sum(size for size, window in sizes if not window) + routing,
        sliding_token=sum(size for size, window in sizes if window),
        window=config.longest_window,
        state=sum(4 * it.shape(shard).state_words for it in config.blocks(DeltaNetConfig)),
    )


def adapter_bytes(
    kernels: Kernels, config: ModelConfig, dtype: torch.dtype, limits: LoraLimits
) -> int:
    """The room that a decoder keeps for adapters: an A and a B of the highest rank everywhere."""
    hidden, table = config.hidden_size, config.vocab_size + config.hidden_size
    blocks = [block for layer in config.layers for block in (layer.mixer, layer.feed_forward)]
    matrices = table + sum(block.lora_parameters_a_rank(hidden) for block in blocks)
    embeddings = table + (config.context_length + hidden if config.embedding.positions else 0)
    a_rank = matrices * kernels.lora_dtype(dtype).itemsize + embeddings * torch.float32.itemsize
    return limits.places * limits.padded_rank * a_rank
