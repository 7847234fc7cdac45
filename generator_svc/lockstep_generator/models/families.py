"""Each family, as its differences from Llama. docs/models.md says how to add one.

A description takes transformers' config object, which knows the defaults and the older spellings,
and raises ValueError for a value that the decoder does not implement.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lockstep_generator.kernels.interface import Activation
from lockstep_generator.models.description import Layout, ModelConfig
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
    return replace(_windowed(_llama(c), c), biased=("qkv",))


def _qwen3(c: Any) -> ModelConfig:
    return replace(_windowed(_llama(c), c), layout=Layout(head_norms=_HEAD_NORMS))


def _phi3(c: Any) -> ModelConfig:
    layout = Layout(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",))
    return replace(_windowed(_llama(c), c), layout=layout)


def _gemma3_text(c: Any) -> ModelConfig:
    whole, sliding = c.rope_parameters["full_attention"], c.rope_parameters["sliding_attention"]
    if score_gain(whole) != 1 or score_gain(sliding) != 1:
        raise ValueError("yarn rope scaling is not supported for Gemma")
    model = _rotary_model(c, whole, "hidden_activation")
    return replace(
        _windowed(model, c),
        layout=Layout(
            head_norms=_HEAD_NORMS,
            mlp_norm="pre_feedforward_layernorm",
            post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        ),
        embedding_scale=c.hidden_size**0.5,
        norm_offset=1.0,
        score_scale=c.query_pre_attn_scalar**-0.5,
        windowed_frequencies=frequencies(sliding, model.head_dim),
    )


def _gemma3(c: Any) -> ModelConfig:
    """The text model inside the sizes that also see images."""
    text = _gemma3_text(c.text_config)
    roots = ("language_model.model.", "model.language_model.")
    layout = replace(text.layout, roots=roots, heads=("lm_head", "language_model.lm_head"))
    return replace(text, layout=layout, tied_embeddings=bool(c.tie_word_embeddings))


def _gpt2(c: Any) -> ModelConfig:
    if c.n_embd % c.n_head:
        raise ValueError("n_embd is no multiple of n_head")
    head_dim = c.n_embd // c.n_head
    return ModelConfig(
        vocab_size=c.vocab_size,
        hidden_size=c.n_embd,
        intermediate_size=c.n_inner or 4 * c.n_embd,
        layers=c.n_layer,
        heads=c.n_head,
        kv_heads=c.n_head,
        head_dim=head_dim,
        norm_epsilon=c.layer_norm_epsilon,
        rotary_frequencies=(0.0,) * (head_dim // 2),
        tied_embeddings=c.tie_word_embeddings,
        context_length=c.n_positions,
        end_token_ids=(),
        layout=Layout(
            roots=("transformer.", ""),
            embedding="wte",
            positions="wpe",
            final_norm="ln_f",
            layers="h",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_out="attn.c_proj",
            mlp_norm="ln_2",
            gate_up=("mlp.c_fc",),
            down="mlp.c_proj",
            transposed=True,
        ),
        layer_norm=True,
        activation=_activation(c, "activation_function"),
        gated=False,
        biased=("qkv", "attention_out", "gate_up", "down"),
        score_scale=None if c.scale_attn_weights else 1.0,
        scale_by_depth=c.scale_attn_by_inverse_layer_idx,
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
    head_dim = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
    return ModelConfig(
        vocab_size=c.vocab_size,
        hidden_size=c.hidden_size,
        intermediate_size=c.intermediate_size,
        layers=c.num_hidden_layers,
        heads=c.num_attention_heads,
        kv_heads=c.num_key_value_heads,
        head_dim=head_dim,
        norm_epsilon=c.rms_norm_eps,
        rotary_frequencies=frequencies(rope, head_dim),
        tied_embeddings=c.tie_word_embeddings,
        context_length=context_length(rope, c.max_position_embeddings),
        end_token_ids=(),
        activation=_activation(c, activation),
        score_scale=head_dim**-0.5 * score_gain(rope),
        biased=("qkv", "attention_out") if getattr(c, "attention_bias", False) else (),
    )


def _windowed(model: ModelConfig, c: Any) -> ModelConfig:
    """`layer_types` says which layers slide. Without it, all do if there is a window."""
    every = "full_attention" if c.sliding_window is None else "sliding_attention"
    kinds = getattr(c, "layer_types", None) or [every] * model.layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"{min(others)} in layer_types is not supported")
    layers = tuple(index for index, kind in enumerate(kinds) if kind == "sliding_attention")
    if layers and (c.sliding_window or 0) < 1:
        raise ValueError(f"it has sliding layers and a sliding_window of {c.sliding_window}")
    return replace(model, window=c.sliding_window if layers else None, windowed_layers=layers)


def _activation(c: Any, option: str) -> Activation:
    if (name := getattr(c, option)) not in _ACTIVATIONS:
        raise ValueError(f"the {option} {name} is not supported")
    return _ACTIVATIONS[name]
