"""Llama, and the changes to it that several families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lockstep_generator.kernels.interface import Activation
from lockstep_generator.models.blocks.attention import AttentionConfig
from lockstep_generator.models.blocks.embedding import EmbeddingConfig
from lockstep_generator.models.blocks.mlp import MlpConfig
from lockstep_generator.models.blocks.norm import NormConfig
from lockstep_generator.models.description import LayerConfig, ModelConfig
from lockstep_generator.models.rotary import context_length, frequencies, score_gain

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    # The tanh form, spelled three ways. What configs call "gelu" is another function.
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
}
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    describe: Callable[[Any], ModelConfig]
    refused: tuple[str, ...] = ()  # Options that must be absent, null or false.


def llama(c: Any) -> ModelConfig:
    return rotary_model(c, c.rope_parameters, "hidden_act")


def rotary_model(c: Any, rope: Mapping[str, Any], activation: str) -> ModelConfig:
    head_dim, bias = head_size(c), bool(getattr(c, "attention_bias", False))
    rotary_frequencies = frequencies(rope, head_dim)
    attention = AttentionConfig(
        heads=c.num_attention_heads,
        kv_heads=c.num_key_value_heads,
        head_dim=head_dim,
        score_scale=head_dim**-0.5 * score_gain(rope),
        qkv_bias=bias,
        out_bias=bias,
    )
    mlp = MlpConfig(c.intermediate_size, read_activation(c, activation))
    return ModelConfig(
        vocab_size=c.vocab_size,
        hidden_size=c.hidden_size,
        context_length=context_length(rope, c.max_position_embeddings),
        embedding=EmbeddingConfig(c.tie_word_embeddings),
        layers=(LayerConfig(attention, mlp),) * c.num_hidden_layers,
        norm=NormConfig(c.rms_norm_eps),
        rotary_frequencies=(rotary_frequencies,),
    )


def windowed(model: ModelConfig, c: Any, rotary_table: int = 0) -> ModelConfig:
    """`layer_types` says which layers slide. Without it, all do if there is a window."""
    every = "full_attention" if c.sliding_window is None else "sliding_attention"
    kinds = getattr(c, "layer_types", None) or [every] * len(model.layers)
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"{min(others)} in layer_types is not supported")
    if "sliding_attention" in kinds and (c.sliding_window or 0) < 1:
        raise ValueError(f"it has sliding layers and a sliding_window of {c.sliding_window}")
    sliding = with_mixers(model, window=c.sliding_window, rotary_table=rotary_table)
    choices = zip(kinds, sliding.layers, model.layers, strict=True)
    layers = (slides if kind == "sliding_attention" else full for kind, slides, full in choices)
    return replace(model, layers=tuple(layers))


def with_mixers(model: ModelConfig, **changes: Any) -> ModelConfig:
    layers = (replace(it, mixer=replace(it.mixer, **changes)) for it in model.layers)
    return replace(model, layers=tuple(layers))


def with_feed_forwards(model: ModelConfig, **changes: Any) -> ModelConfig:
    layers = (replace(it, feed_forward=replace(it.feed_forward, **changes)) for it in model.layers)
    return replace(model, layers=tuple(layers))


def head_size(c: Any) -> int:
    head_dim: int = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
    return head_dim


def read_activation(c: Any, option: str) -> Activation:
    if (name := getattr(c, option)) not in _ACTIVATIONS:
        raise ValueError(f"the {option} {name} is not supported")
    return _ACTIVATIONS[name]
