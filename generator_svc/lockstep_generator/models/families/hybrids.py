"""The families that mix recurrent layers with attention."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from lockstep_generator.models.blocks.delta_net import DeltaNetConfig
from lockstep_generator.models.description import Layout, ModelConfig
from lockstep_generator.models.families.base import (
    QK_NORMS,
    Family,
    llama,
    with_layers,
    with_mixers,
)
from lockstep_generator.models.families.experts import EXPERT_COUNTS, with_qwen_experts


def _qwen3_5_text(c: Any, by_key_head: bool = False) -> ModelConfig:
    """For text, its multimodal rotary positions are the usual ones."""
    if others := set(c.layer_types) - {"full_attention", "linear_attention"}:
        raise ValueError(f"{min(others)} in layer_types is not supported")
    if c.hidden_act not in ("silu", "swish"):
        raise ValueError(f"the hidden_act {c.hidden_act} is not supported")
    model = with_mixers(llama(c, partial=True), gated=True, head_norms=QK_NORMS)
    mixer = DeltaNetConfig(
        *(c.linear_num_key_heads, c.linear_num_value_heads),
        *(c.linear_key_head_dim, c.linear_value_head_dim, c.linear_conv_kernel_dim, by_key_head),
    )
    recurrent = replace(model, layers=tuple(replace(it, mixer=mixer) for it in model.layers))
    return replace(
        with_layers(model, recurrent, [kind == "linear_attention" for kind in c.layer_types]),
        norm=replace(model.norm, offset=1.0),
        layout=Layout(roots=("model.", "model.language_model.", "")),
    )


def _qwen3_5_moe_text(c: Any) -> ModelConfig:
    return with_qwen_experts(_qwen3_5_text(c), c, normalized=True, shared=True)


def _qwen3_next(c: Any) -> ModelConfig:
    return with_qwen_experts(_qwen3_5_text(c, by_key_head=True), c, c.norm_topk_prob, shared=True)


def _within(describe: Callable[[Any], ModelConfig]) -> Callable[[Any], ModelConfig]:
    """The text model inside one that also sees images."""

    def text_model(c: Any) -> ModelConfig:
        text = describe(c.text_config)
        tied = bool(c.tie_word_embeddings or text.embedding.tied)
        return replace(text, embedding=replace(text.embedding, tied=tied))

    return text_model


_DENSE = ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM")
_SPARSE = ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM")

FAMILIES: Mapping[str, Family] = {
    "qwen3_5": Family(_DENSE, _within(_qwen3_5_text)),
    "qwen3_5_text": Family(_DENSE[1:], _qwen3_5_text),
    "qwen3_5_moe": Family(_SPARSE, _within(_qwen3_5_moe_text), (), EXPERT_COUNTS),
    "qwen3_5_moe_text": Family(_SPARSE[1:], _qwen3_5_moe_text, (), EXPERT_COUNTS),
    "qwen3_next": Family(("Qwen3NextForCausalLM",), _qwen3_next, (), EXPERT_COUNTS),
}
