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
    QK_NORMS,
    Family,
    granite_multipliers,
    head_size,
    llama,
    read_activation,
    rotary_model,
    windowed,
    with_feed_forwards,
    with_layers,
    with_mixers,
)
from lockstep_generator.models.rotary import score_gain


def _mistral(c: Any) -> ModelConfig:
    return windowed(llama(c), c)


def _qwen2(c: Any) -> ModelConfig:
    return with_mixers(windowed(llama(c), c), qkv_bias=True, out_bias=False)


def _qwen3(c: Any) -> ModelConfig:
    return with_mixers(windowed(llama(c), c), head_norms=QK_NORMS)


def _phi3(c: Any) -> ModelConfig:
    model = with_mixers(windowed(llama(c, partial=True), c), qkv=("self_attn.qkv_proj",))
    return with_feed_forwards(model, gate_up=("mlp.gate_up_proj",))


def _smollm3(c: Any) -> ModelConfig:
    model = windowed(llama(c), c)
    unrotated = [not rotates for rotates in c.no_rope_layers[: c.num_hidden_layers]]
    plain = with_mixers(model, rotary_table=1, score_scale=None)
    if model.rotary_gain != 1:
        raise ValueError("longrope rope scaling is not supported for SmolLM3")
    tables = *model.rotary_frequencies, (0.0,) * (head_size(c) // 2)
    return replace(with_layers(model, plain, unrotated), rotary_frequencies=tables)


def _granite(c: Any) -> ModelConfig:
    return granite_multipliers(llama(c), c)


def _after_norms(model: ModelConfig) -> ModelConfig:
    """OLMo norms what leaves a block, not what enters it."""
    model = with_mixers(
        model, norm=None, whole_norms=QK_NORMS, post_norm="post_attention_layernorm"
    )
    return with_feed_forwards(model, norm=None, post_norm="post_feedforward_layernorm")


def _olmo2(c: Any) -> ModelConfig:
    return _after_norms(llama(c))


def _olmo3(c: Any) -> ModelConfig:
    whole, sliding = (
        windowed(rotary_model(c, c.rope_parameters[kind], "hidden_act"), c, rotary_table=1)
        for kind in ("full_attention", "sliding_attention")
    )
    model = with_layers(whole, sliding, [kind == "sliding_attention" for kind in c.layer_types])
    tables = whole.rotary_frequencies + sliding.rotary_frequencies
    return replace(_after_norms(model), rotary_frequencies=tables)


def _gemma(c: Any, rope: Mapping[str, Any], rotary_table: int) -> ModelConfig:
    if score_gain(rope) != 1:
        raise ValueError("yarn rope scaling is not supported for Gemma")
    model = with_mixers(
        windowed(rotary_model(c, rope, "hidden_activation"), c, rotary_table),
        score_scale=c.query_pre_attn_scalar**-0.5,
        post_norm="post_attention_layernorm",
    )
    model = with_feed_forwards(
        model, norm="pre_feedforward_layernorm", post_norm="post_feedforward_layernorm"
    )
    return replace(
        model,
        embedding=replace(model.embedding, scale=c.hidden_size**0.5),
        norm=replace(model.norm, offset=1.0),
    )


def _gemma2(c: Any) -> ModelConfig:
    model = with_mixers(_gemma(c, c.rope_parameters, 0), score_cap=c.attn_logit_softcapping)
    return replace(model, embedding=replace(model.embedding, logit_cap=c.final_logit_softcapping))


def _gemma3_text(c: Any) -> ModelConfig:
    whole, sliding = (
        _gemma(c, c.rope_parameters[kind], 1) for kind in ("full_attention", "sliding_attention")
    )
    tables = whole.rotary_frequencies + sliding.rotary_frequencies
    return replace(with_mixers(whole, head_norms=QK_NORMS), rotary_frequencies=tables)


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


def _gpt_neox(c: Any) -> ModelConfig:
    model = with_mixers(
        llama(c, partial=True),
        float32=True,  # Pythia's scores are so large that 16-bit keys move a logprob by up to 1.
        qkv_by_head=True,
        qkv=("attention.query_key_value",),
        out="attention.dense",
    )
    model = with_feed_forwards(
        model, gated=False, bias=True, gate_up=("mlp.dense_h_to_4h",), down="mlp.dense_4h_to_h"
    )
    return replace(
        model,
        embedding=replace(model.embedding, tokens="embed_in", head=("embed_out", "lm_head")),
        layers=tuple(replace(it, parallel=bool(c.use_parallel_residual)) for it in model.layers),
        norm=replace(model.norm, layer_norm=True),
        layout=Layout(roots=("gpt_neox.", ""), final_norm="final_layer_norm"),
    )


_SOFT_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")

FAMILIES: Mapping[str, Family] = {
    "llama": Family(("LlamaForCausalLM", "LLaMAForCausalLM"), llama, reads=("mlp_bias",)),
    "mistral": Family(("MistralForCausalLM",), _mistral, ("attention_bias",)),
    "qwen2": Family(("Qwen2ForCausalLM",), _qwen2),
    "qwen3": Family(("Qwen3ForCausalLM",), _qwen3),
    "phi3": Family(("Phi3ForCausalLM",), _phi3, ("attention_bias", "layer_types")),
    "smollm3": Family(("SmolLM3ForCausalLM",), _smollm3, reads=("mlp_bias",)),
    "granite": Family(("GraniteForCausalLM",), _granite, reads=("mlp_bias",)),
    "olmo2": Family(("Olmo2ForCausalLM",), _olmo2),
    "olmo3": Family(("Olmo3ForCausalLM",), _olmo3),
    "gemma2": Family(("Gemma2ForCausalLM",), _gemma2, reads=_SOFT_CAPS),
    "gemma3_text": Family(("Gemma3ForCausalLM",), _gemma3_text),
    "gemma3": Family(("Gemma3ForConditionalGeneration",), _gemma3),
    "gpt2": Family(("GPT2LMHeadModel",), _gpt2),
    "gpt_neox": Family(("GPTNeoXForCausalLM",), _gpt_neox),
}
