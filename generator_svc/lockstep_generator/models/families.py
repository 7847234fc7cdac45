"""Each family, as its differences from Llama. docs/models.md says how to add one.

A description takes transformers' config object, which knows the defaults and the older spellings,
and raises ValueError for a value that the decoder does not implement.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lockstep_generator.kernels.interface import Activation
from lockstep_generator.models.blocks.attention import AttentionConfig
from lockstep_generator.models.blocks.embedding import EmbeddingConfig
from lockstep_generator.models.blocks.mlp import MlpConfig
from lockstep_generator.models.blocks.norm import NormConfig
from lockstep_generator.models.description import LayerConfig, Layout, ModelConfig
from lockstep_generator.models.rotary import context_length, frequencies, score_gain

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    # The tanh form, spelled three ways. What configs call "gelu" is another function.
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
}
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    describe: Callable[[Any], ModelConfig]
    refused: tuple[str, ...] = ()  # Options that must be absent, null or false.


def _llama(c: Any) -> ModelConfig:
    return _rotary_model(c, c.rope_parameters, "hidden_act")


def _mistral(c: Any) -> ModelConfig:
    return _windowed(_llama(c), c)


def _qwen2(c: Any) -> ModelConfig:
    return _with_mixers(_windowed(_llama(c), c), qkv_bias=True, out_bias=False)


def _qwen3(c: Any) -> ModelConfig:
    return _with_mixers(_windowed(_llama(c), c), head_norms=_HEAD_NORMS)


def _phi3(c: Any) -> ModelConfig:
    model = _with_mixers(_windowed(_llama(c), c), qkv=("self_attn.qkv_proj",))
    return _with_feed_forwards(model, gate_up=("mlp.gate_up_proj",))


def _gemma3_text(c: Any) -> ModelConfig:
    whole, sliding = c.rope_parameters["full_attention"], c.rope_parameters["sliding_attention"]
    if score_gain(whole) != 1 or score_gain(sliding) != 1:
        raise ValueError("yarn rope scaling is not supported for Gemma")
    model = _with_mixers(
        _windowed(_rotary_model(c, whole, "hidden_activation"), c, rotary_table=1),
        score_scale=c.query_pre_attn_scalar**-0.5,
        head_norms=_HEAD_NORMS,
        post_norm="post_attention_layernorm",
    )
    model = _with_feed_forwards(
        model, norm="pre_feedforward_layernorm", post_norm="post_feedforward_layernorm"
    )
    return replace(
        model,
        embedding=replace(model.embedding, scale=c.hidden_size**0.5),
        norm=replace(model.norm, offset=1.0),
        rotary_frequencies=(*model.rotary_frequencies, frequencies(sliding, _head_dim(c))),
    )


def _gemma3(c: Any) -> ModelConfig:
    """The text model inside the sizes that also see images."""
    text, head = _gemma3_text(c.text_config), ("lm_head", "language_model.lm_head")
    return replace(
        text,
        embedding=replace(text.embedding, tied=bool(c.tie_word_embeddings), head=head),
        layout=Layout(roots=("language_model.model.", "model.language_model.")),
    )


def _gpt2(c: Any) -> ModelConfig:
    if c.n_embd % c.n_head:
        raise ValueError("n_embd is no multiple of n_head")
    attention = AttentionConfig(
        heads=c.n_head,
        kv_heads=c.n_head,
        head_dim=c.n_embd // c.n_head,
        score_scale=None if c.scale_attn_weights else 1.0,
        scale_by_depth=c.scale_attn_by_inverse_layer_idx,
        qkv_bias=True,
        out_bias=True,
        norm="ln_1",
        qkv=("attn.c_attn",),
        out="attn.c_proj",
    )
    mlp = MlpConfig(
        intermediate_size=c.n_inner or 4 * c.n_embd,
        activation=_activation(c, "activation_function"),
        gated=False,
        bias=True,
        norm="ln_2",
        gate_up=("mlp.c_fc",),
        down="mlp.c_proj",
    )
    return ModelConfig(
        vocab_size=c.vocab_size,
        hidden_size=c.n_embd,
        context_length=c.n_positions,
        embedding=EmbeddingConfig(c.tie_word_embeddings, tokens="wte", positions="wpe"),
        layers=(LayerConfig(attention, mlp),) * c.n_layer,
        norm=NormConfig(c.layer_norm_epsilon, layer_norm=True),
        rotary_frequencies=((0.0,) * (attention.head_dim // 2),),
        layout=Layout(roots=("transformer.", ""), layers="h", final_norm="ln_f", transposed=True),
    )


# By `model_type`.
FAMILIES: Mapping[str, Family] = {
    "llama": Family(("LlamaForCausalLM", "LLaMAForCausalLM"), _llama),
    "mistral": Family(("MistralForCausalLM",), _mistral, ("attention_bias",)),
    "qwen2": Family(("Qwen2ForCausalLM",), _qwen2),
    "qwen3": Family(("Qwen3ForCausalLM",), _qwen3),
    "phi3": Family(("Phi3ForCausalLM",), _phi3, ("attention_bias", "layer_types")),
    "gemma3_text": Family(("Gemma3ForCausalLM",), _gemma3_text),
    "gemma3": Family(("Gemma3ForConditionalGeneration",), _gemma3),
    "gpt2": Family(("GPT2LMHeadModel",), _gpt2),
}


def _rotary_model(c: Any, rope: Mapping[str, Any], activation: str) -> ModelConfig:
    head_dim, bias = _head_dim(c), bool(getattr(c, "attention_bias", False))
    rotary_frequencies = frequencies(rope, head_dim)
    attention = AttentionConfig(
        heads=c.num_attention_heads,
        kv_heads=c.num_key_value_heads,
        head_dim=head_dim,
        score_scale=head_dim**-0.5 * score_gain(rope),
        qkv_bias=bias,
        out_bias=bias,
    )
    mlp = MlpConfig(c.intermediate_size, _activation(c, activation))
    return ModelConfig(
        vocab_size=c.vocab_size,
        hidden_size=c.hidden_size,
        context_length=context_length(rope, c.max_position_embeddings),
        embedding=EmbeddingConfig(c.tie_word_embeddings),
        layers=(LayerConfig(attention, mlp),) * c.num_hidden_layers,
        norm=NormConfig(c.rms_norm_eps),
        rotary_frequencies=(rotary_frequencies,),
    )


def _windowed(model: ModelConfig, c: Any, rotary_table: int = 0) -> ModelConfig:
    """`layer_types` says which layers slide. Without it, all do if there is a window."""
    every = "full_attention" if c.sliding_window is None else "sliding_attention"
    kinds = getattr(c, "layer_types", None) or [every] * len(model.layers)
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"{min(others)} in layer_types is not supported")
    if "sliding_attention" in kinds and (c.sliding_window or 0) < 1:
        raise ValueError(f"it has sliding layers and a sliding_window of {c.sliding_window}")
    sliding = _with_mixers(model, window=c.sliding_window, rotary_table=rotary_table)
    choices = zip(kinds, sliding.layers, model.layers, strict=True)
    layers = (slides if kind == "sliding_attention" else full for kind, slides, full in choices)
    return replace(model, layers=tuple(layers))


def _with_mixers(model: ModelConfig, **changes: Any) -> ModelConfig:
    layers = (replace(it, mixer=replace(it.mixer, **changes)) for it in model.layers)
    return replace(model, layers=tuple(layers))


def _with_feed_forwards(model: ModelConfig, **changes: Any) -> ModelConfig:
    layers = (replace(it, feed_forward=replace(it.feed_forward, **changes)) for it in model.layers)
    return replace(model, layers=tuple(layers))


def _head_dim(c: Any) -> int:
    head_dim: int = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
    return head_dim


def _activation(c: Any, option: str) -> Activation:
    if (name := getattr(c, option)) not in _ACTIVATIONS:
        raise ValueError(f"the {option} {name} is not supported")
    return _ACTIVATIONS[name]
