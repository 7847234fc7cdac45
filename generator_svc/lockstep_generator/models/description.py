"""All that the decoder needs to know of a model. Here and in the blocks, defaults are Llama's.

A description holds only plain values, tuples and other descriptions, since the fingerprint hashes
it (identity.py). A new field needs a default that means "as before", and that never changes.
"""

from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from lockstep_generator.models.blocks.attention import AttentionConfig
from lockstep_generator.models.blocks.delta_net import DeltaNetConfig
from lockstep_generator.models.blocks.embedding import EmbeddingConfig
from lockstep_generator.models.blocks.experts import ExpertsConfig
from lockstep_generator.models.blocks.mlp import MlpConfig
from lockstep_generator.models.blocks.norm import NormConfig

# A new kind of block joins one of these, as a union.
MixerConfig: TypeAlias = AttentionConfig | DeltaNetConfig
FeedForwardConfig: TypeAlias = MlpConfig | ExpertsConfig
_Block = TypeVar("_Block")


@dataclass(frozen=True)
class LayerConfig:
    mixer: MixerConfig
    feed_forward: FeedForwardConfig
    parallel: bool = False  # Whether both read the layer's input.

    @property
    def blocks(self) -> tuple[MixerConfig | FeedForwardConfig, ...]:
        shared = self.feed_forward.shared if isinstance(self.feed_forward, ExpertsConfig) else None
        return self.mixer, self.feed_forward, *([shared] if shared else [])


@dataclass(frozen=True)
class Layout:
    """Where a checkpoint keeps the blocks' weights."""

    roots: tuple[str, ...] = ("model.", "")  # Any of these prefixes.
    layers: str = "layers"
    final_norm: str = "norm"
    transposed: bool = False  # Whether a layer's matrices are stored as [inputs, outputs].


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    context_length: int
    embedding: EmbeddingConfig
    layers: tuple[LayerConfig, ...]
    norm: NormConfig
    # Of each rotary table, which layers share: one for each pair of a head's first dimensions.
    rotary_frequencies: tuple[tuple[float, ...], ...]
    layout: Layout = Layout()
    end_token_ids: tuple[int, ...] = ()
    rotary_gain: float = 1.0  # What the dimensions that are rotated are multiplied by.
    # The residual is held divided by this. A model that scales every block's result by it then
    # takes no step for that, as a norm does not see a scale.
    residual_unit: float = 1.0

    def __post_init__(self) -> None:
        if not self.layers:
            raise ValueError("it has no layers")

    def blocks(self, kind: type[_Block]) -> list[_Block]:
        """Those of that kind, layer after layer."""
        return [it for layer in self.layers for it in layer.blocks if isinstance(it, kind)]

    @property
    def is_recurrent(self) -> bool:
        return bool(self.blocks(DeltaNetConfig))

    @property
    def longest_window(self) -> int:
        return max((it.window or 0 for it in self.blocks(AttentionConfig)), default=0)

    @property
    def routing_shape(self) -> tuple[int, int]:
        """How many layers have experts, and how many a token takes in each."""
        layers = self.blocks(ExpertsConfig)
        return len(layers), layers[0].router.chosen if layers else 0

    def splits(self, size: int) -> bool:
        """Whether so many ranks can share it."""
        blocks = (block for layer in self.layers for block in layer.blocks)
        return size <= min(self.hidden_size, self.vocab_size) and all(
            it.splits(size) for it in blocks
        )
