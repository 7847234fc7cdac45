"""A GGUF model's weights, under the names that its description uses."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep._service.gguf.model import GgufModel
from lockstep_generator.kernels.sources import Dense, WeightSource, dequantized
from lockstep_generator.models.blocks.attention import AttentionConfig
from lockstep_generator.models.blocks.mlp import MlpConfig
from lockstep_generator.models.description import LayerConfig, ModelConfig
from lockstep_generator.models.formats.gguf.description import ROPE_FACTORS
from lockstep_generator.models.formats.gguf.tensors import FLOATS, read_tensor
from lockstep_generator.models.formats.stored import StoredCheckpoint

_POSITIONS = "position_embd"


class _Part(NamedTuple):
    """A weight, and perhaps a bias."""

    key: str  # In transformers.
    name: str  # In GGUF.
    has_bias: bool = False
    rotary_heads: int = 0


class GgufCheckpoint(StoredCheckpoint):
    def __init__(self, name: str, model: GgufModel, config: ModelConfig, dtype: str = "auto"):
        self._model = model
        self._parts = {
            part.key + ending: part._replace(name=part.name + ending)
            for part in _parts(config, interleaved=model.architecture == "llama")
            for ending in (".weight", ".bias")[: 1 + part.has_bias]
        }
        wanted = {part.name for part in self._parts.values()}
        if missing := wanted - model.tensors.keys():
            raise model.refusal(f"lacks the tensor {min(missing)}")
        if unused := model.tensors.keys() - wanted - {ROPE_FACTORS}:
            raise model.refusal(
                f"has the tensor {min(unused)!r}, which {model.architecture} as supported here "
                "does not use"
            )

        tensors = [model.tensors[it] for it in sorted(wanted)]
        types: Counter[str] = Counter()
        for it in tensors:
            if len(it.shape) > 1 and not it.name.startswith(_POSITIONS):
                types[it.type] += math.prod(it.shape)
        own = _natural_dtype(model, set(types)) if dtype == "auto" else getattr(torch, dtype)
        sizes = (
            math.prod(it.shape) * own.itemsize if it.type in FLOATS else it.size for it in tensors
        )
        super().__init__(
            name,
            own,
            parameters=sum(math.prod(it.shape) for it in tensors),
            weight_bytes=sum(sizes),
            quantization=next((it for it, _ in types.most_common() if it not in FLOATS), None),
        )

    def __contains__(self, key: str) -> bool:
        return key in self._parts

    def differ(self, key: str, other: str) -> bool:
        return key in self and other in self  # A tied head is not stored.

    def read(self, key: str, *shape: int) -> Tensor:
        """Tables come as float32 too, since they are stored so beside narrower matrices."""
        return self._hashed(dequantized(self._source(key, shape)).view(shape))

    def matrix(self, key: str, outputs: int, inputs: int, transposed: bool = False) -> WeightSource:
        weight = self._source(key, (outputs, inputs))  # The converter has undone any transposing.
        if isinstance(weight, Dense):
            weight = Dense(weight.values.to(self.dtype))
        return self._hashed(weight)

    def _source(self, key: str, shape: tuple[int, ...]) -> WeightSource:
        part = self._parts[key]
        tensor = self._model.tensors[part.name]
        if tensor.shape != shape:
            raise self._model.refusal(
                f"has {part.name} as {list(tensor.shape)}, where its metadata calls for "
                f"{list(shape)}"
            )
        return read_tensor(tensor, part.rotary_heads)


def _natural_dtype(model: GgufModel, types: set[str]) -> torch.dtype:
    """One that holds every unquantized matrix exactly."""
    if floats := [FLOATS[it] for it in types if it in FLOATS]:
        return floats[0] if len(floats) == 1 else torch.float32
    # float16 is nearer to the stored weights, but Gemma's activations overflow it.
    return torch.bfloat16 if model.architecture == "gemma3" else torch.float16


def _parts(config: ModelConfig, interleaved: bool) -> Iterator[_Part]:
    root, embedding, layer_norm = config.layout.roots[0], config.embedding, config.norm.layer_norm
    yield _Part(root + embedding.tokens, "token_embd")
    yield _Part(root + config.layout.final_norm, "output_norm", layer_norm)
    if embedding.positions:
        yield _Part(root + embedding.positions, _POSITIONS)
    if not embedding.tied:
        yield _Part(embedding.head[0], "output")
    for index, layer in enumerate(config.layers):
        for part in _layer_parts(layer, layer_norm, interleaved):
            key = f"{root}{config.layout.layers}.{index}.{part.key}"
            yield part._replace(key=key, name=f"blk.{index}.{part.name}")


def _layer_parts(layer: LayerConfig, layer_norm: bool, interleaved: bool) -> Iterator[_Part]:
    attention, mlp = layer.mixer, layer.feed_forward
    assert isinstance(attention, AttentionConfig)
    assert isinstance(mlp, MlpConfig)
    assert attention.norm
    assert mlp.norm
    yield _Part(attention.norm, "attn_norm", layer_norm)
    if len(attention.qkv) == 1:
        yield _Part(attention.qkv[0], "attn_qkv", attention.qkv_bias)
    else:
        heads = (attention.heads, attention.kv_heads, 0) if interleaved else (0, 0, 0)
        for key, letter, count in zip(attention.qkv, "qkv", heads, strict=True):
            yield _Part(key, f"attn_{letter}", attention.qkv_bias, count)
    for key, letter in zip(attention.head_norms, "qk", strict=False):
        yield _Part(key, f"attn_{letter}_norm")
    yield _Part(attention.out, "attn_output", attention.out_bias)
    if attention.post_norm:
        yield _Part(attention.post_norm, "post_attention_norm")

    yield _Part(mlp.norm, "ffn_norm", layer_norm)
    if len(mlp.gate_up) == 2:  # Else any gate is in ffn_up.
        yield _Part(mlp.gate_up[0], "ffn_gate")
    yield _Part(mlp.gate_up[-1], "ffn_up", mlp.bias)
    yield _Part(mlp.down, "ffn_down", mlp.bias)
    if mlp.post_norm:
        yield _Part(mlp.post_norm, "post_ffw_norm")
