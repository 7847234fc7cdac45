"""All that the decoder needs to know of a model. Here and in the blocks, defaults are Llama's.

A description holds only plain values, tuples and other descriptions, since the fingerprint hashes
it (identity.py). A new field needs a default that means "as before", and that never changes.
"""

from dataclasses import dataclass
from typing import TypeAlias

from lockstep_generator.models.blocks.attention import AttentionConfig
from lockstep_generator.models.blocks.embedding import EmbeddingConfig
from lockstep_generator.models.blocks.mlp import MlpConfig
from lockstep_generator.models.blocks.norm import NormConfig

# A new kind of block joins one of these, as a union.
MixerConfig: TypeAlias = AttentionConfig
FeedForwardConfig: TypeAlias = MlpConfig


@dataclass(frozen=True)
class LayerConfig:
    mixer: MixerConfig
    feed_forward: FeedForwardConfig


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
    # Of each rotary table, which layers share. Frequencies of zero rotate nothing.
    rotary_frequencies: tuple[tuple[float, ...], ...]
    layout: Layout = Layout()
    end_token_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not self.layers:
            raise ValueError("it has no layers")
