"""The families in which every layer is attention and an MLP."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lockstep_generator.models.blocks.attention import AttentionConfig
from lockstep_generator.models.blocks.embedding import EmbeddingConfig
from lockstep_generator.models.blocks.mlp import MlpConfig
from lockstep_generator.models.blocks.norm import NormConfig
from lockstep_generator.models.description import LayerConfig, Layout, ModelConfig
from lockstep_generator.models.families.base import (
    HEAD_NORMS,
    Family,
    head_size,
    llama,
    read_activation,
    rotary_model,
    windowed,
    with_feed_forwards,
    with_mixers,
)
from lockstep_generator.models.rotary import frequencies, score_gain


def _mistral(c: Any) -> ModelConfig:
    return windowed(llama(c), c)


def _qwen2(c: Any) -> ModelConfig:
    return with_mixers(windowed(llama(c), c), qkv_bias=True, out_bias=False)


def _qwen3(c: Any) -> ModelConfig:
    return with_mixers(windowed(llama(c), c), head_norms=HEAD_NORMS)


def _phi3(c: Any) -> ModelConfig:
    model = with_mixers(windowed(llama(c), c), qkv=("self_attn.qkv_proj",))
    return with_feed_forwards(model, gate_up=("mlp.gate_up_proj",))


def _gemma3_text(c: Any) -> ModelConfig:
    whole, sliding = c.rope_parameters["full_attention"], c.rope_parameters["sliding_attention"]
    if score_gain(whole) != 1 or score_gain(sliding) != 1:
        raise ValueError("yarn rope scaling is not supported for Gemma")
    model = with_mixers(
        windowed(rotary_model(c, whole, "hidden_activation"), c, rotary_table=1),
        score_scale=c.query_pre_attn_scalar**-0.5,
        head_norms=HEAD_NORMS,
        post_norm="post_attention_layernorm",
    )
    model = with_feed_forwards(
        model, norm="pre_feedforward_layernorm", post_norm="post_feedforward_layernorm"
    )
    return replace(
        model,
        embedding=replace(model.embedding, scale=c.hidden_size**0.5),
        norm=replace(model.norm, offset=1.0),
        rotary_frequencies=(*model.rotary_frequencies, frequencies(sliding, head_size(c))),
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
        activation=read_activation(c, "activation_function"),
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


FAMILIES: Mapping[str, Family] = {
    "llama": Family(("LlamaForCausalLM", "LLaMAForCausalLM"), llama),
    "mistral": Family(("MistralForCausalLM",), _mistral, ("attention_bias",)),
    "qwen2": Family(("Qwen2ForCausalLM",), _qwen2),
    "qwen3": Family(("Qwen3ForCausalLM",), _qwen3),
    "phi3": Family(("Phi3ForCausalLM",), _phi3, ("attention_bias", "layer_types")),
    "gemma3_text": Family(("Gemma3ForCausalLM",), _gemma3_text),
    "gemma3": Family(("Gemma3ForConditionalGeneration",), _gemma3),
    "gpt2": Family(("GPT2LMHeadModel",), _gpt2),
}
