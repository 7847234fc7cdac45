"""Llama, and the changes to it that several families share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lockstep_generator.kernels.matrix import Activation
from lockstep_generator.models.blocks.attention import AttentionConfig
from lockstep_generator.models.blocks.embedding import EmbeddingConfig
from lockstep_generator.models.blocks.mlp import MlpConfig
from lockstep_generator.models.blocks.norm import NormConfig
from lockstep_generator.models.description import LayerConfig, ModelConfig
from lockstep_generator.models.rotary import context_length, frequencies, rotated_gain, score_gain

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "erf_gelu",
    # The tanh form, spelled three ways.
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
}
QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    describe: Callable[[Any], ModelConfig]
    refused: tuple[str, ...] = ()  # Options that must be absent, null or false.
    reads: tuple[str, ...] = ()  # Options that it implements, and that other families refuse.


def llama(c: Any, partial: bool = False) -> ModelConfig:
    return rotary_model(c, c.rope_parameters, "hidden_act", partial)


def rotary_model(
    c: Any, rope: Mapping[str, Any], activation: str, partial: bool = False
) -> ModelConfig:
    """`partial` says whether the family reads partial_rotary_factor."""
    head_dim, bias = head_size(c), bool(getattr(c, "attention_bias", False))
    rotated = int(head_dim * (rope.get("partial_rotary_factor") or 1))
    if rotated != head_dim and not (partial and 0 < rotated < head_dim and rotated % 2 == 0):
        raise ValueError(
            f"a partial_rotary_factor of {rope['partial_rotary_factor']} is not supported"
        )
    rotary_frequencies = frequencies(rope, rotated)
    attention = AttentionConfig(
        heads=c.num_attention_heads,
        kv_heads=getattr(c, "num_key_value_heads", c.num_attention_heads),
        head_dim=head_dim,
        score_scale=head_dim**-0.5 * (score_gain(rope) if rotated == head_dim else 1.0),
        qkv_bias=bias,
        out_bias=bias,
    )
    inner = getattr(c, "intermediate_size", 0)  # Some have only experts.
    mlp = MlpConfig(inner, read_activation(c, activation), bias=bool(getattr(c, "mlp_bias", False)))
    return ModelConfig(
        vocab_size=c.vocab_size,
        hidden_size=c.hidden_size,
        context_length=context_length(rope, c.max_position_embeddings),
        embedding=EmbeddingConfig(c.tie_word_embeddings),
        layers=(LayerConfig(attention, mlp),) * c.num_hidden_layers,
        norm=NormConfig(getattr(c, "rms_norm_eps", None) or c.layer_norm_eps),
        rotary_frequencies=(rotary_frequencies,),
        rotary_gain=rotated_gain(rope, rotated < head_dim),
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
    return with_layers(model, sliding, [kind == "sliding_attention" for kind in kinds])


def with_mixers(model: ModelConfig, **changes: Any) -> ModelConfig:
    layers = (replace(it, mixer=replace(it.mixer, **changes)) for it in model.layers)
    return replace(model, layers=tuple(layers))


def with_feed_forwards(model: ModelConfig, **changes: Any) -> ModelConfig:
    layers = (replace(it, feed_forward=replace(it.feed_forward, **changes)) for it in model.layers)
    return replace(model, layers=tuple(layers))


def with_layers(model: ModelConfig, other: ModelConfig, chosen: Iterable[bool]) -> ModelConfig:
    """With the other's layer wherever `chosen` is true."""
    choices = zip(chosen, other.layers, model.layers, strict=True)
    return replace(model, layers=tuple(theirs if it else own for it, theirs, own in choices))


def granite_multipliers(model: ModelConfig, c: Any) -> ModelConfig:
    unit = float(c.residual_multiplier)
    scales = c.embedding_multiplier / unit, 1 / c.logits_scaling
    return replace(
        with_mixers(model, score_scale=c.attention_multiplier * score_gain(c.rope_parameters)),
        embedding=replace(model.embedding, scale=scales[0], logit_scale=scales[1]),
        norm=replace(model.norm, epsilon=model.norm.epsilon / (unit * unit)),
        residual_unit=unit,
    )


def head_size(c: Any) -> int:
    head_dim: int = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
    return head_dim


def read_activation(c: Any, option: str) -> Activation:
    if (name := getattr(c, option)) not in _ACTIVATIONS:
        raise ValueError(f"the {option} {name} is not supported")
    return _ACTIVATIONS[name]
