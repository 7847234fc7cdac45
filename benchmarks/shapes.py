"""Well-known models' shapes, and random weights for them, so that nothing need be downloaded."""

import torch
from torch import Tensor

from lockstep_generator.models.blocks.attention import AttentionConfig
from lockstep_generator.models.blocks.embedding import EmbeddingConfig
from lockstep_generator.models.blocks.mlp import MlpConfig
from lockstep_generator.models.blocks.norm import NormConfig
from lockstep_generator.models.description import LayerConfig, ModelConfig
from lockstep_generator.models.formats.checkpoint import Checkpoint
from lockstep_generator.models.rotary import frequencies


def _shape(
    vocab: int, hidden: int, inner: int, layers: int, heads: tuple[int, int, int], tied: bool
) -> ModelConfig:
    return ModelConfig(
        vocab_size=vocab,
        hidden_size=hidden,
        context_length=32768,
        embedding=EmbeddingConfig(tied),
        layers=(LayerConfig(AttentionConfig(*heads), MlpConfig(inner)),) * layers,
        norm=NormConfig(1e-5),
        rotary_frequencies=(frequencies({"rope_theta": 5e5}, heads[2]),),
    )


SHAPES = {
    "llama-3.1-8b": _shape(128256, 4096, 14336, 32, (32, 8, 128), tied=False),
    "llama-3.2-1b": _shape(128256, 2048, 8192, 16, (32, 8, 64), tied=True),
    "qwen3-0.6b": _shape(151936, 1024, 3072, 28, (16, 8, 128), tied=True),
    "toy": _shape(211, 78, 600, 1, (6, 2, 22), tied=True),
}


class RandomWeights(Checkpoint):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self._device = dtype, device

    def __contains__(self, key: str) -> bool:
        return True

    def differ(self, key: str, other: str) -> bool:
        return False

    def read(self, key: str, *shape: int) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape, device=self._device)
        return torch.empty(shape, dtype=self.dtype, device=self._device).normal_(std=0.02)
