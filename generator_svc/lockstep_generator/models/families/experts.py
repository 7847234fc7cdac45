"""The families whose feed-forward blocks are mixtures of experts."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from lockstep_generator.kernels.matrix import CLAMP, CLAMPED_SLOPE
from lockstep_generator.kernels.routing import Router
from lockstep_generator.models.blocks.experts import ExpertsConfig
from lockstep_generator.models.blocks.mlp import MlpConfig
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.models.expert_weights import ExpertNames
from lockstep_generator.models.families.base import (
    QK_NORMS,
    Family,
    granite_multipliers,
    llama,
    read_activation,
    windowed,
    with_mixers,
)

EXPERT_COUNTS = ("num_experts", "num_local_experts")


def with_qwen_experts(model: ModelConfig, c: Any, normalized: bool, shared: bool) -> ModelConfig:
    router = Router(c.num_experts, c.num_experts_per_tok, bool(normalized))
    experts = _experts(c, router, c.moe_intermediate_size)
    if shared:
        mlp = _shared(c, "mlp.shared_expert", c.shared_expert_intermediate_size)
        experts = replace(experts, shared=mlp, shared_gate="mlp.shared_expert_gate")
    dense, step = getattr(c, "mlp_only_layers", ()), getattr(c, "decoder_sparse_step", 1)
    return _with(model, experts, lambda index: index not in dense and (index + 1) % step == 0)


def _with(
    model: ModelConfig, experts: ExpertsConfig, is_sparse: Callable[[int], bool] = lambda _: True
) -> ModelConfig:
    layers = (
        replace(layer, feed_forward=experts) if is_sparse(index) else layer
        for index, layer in enumerate(model.layers)
    )
    return replace(model, layers=tuple(layers))


def _experts(c: Any, router: Router, inner: int, **options: Any) -> ExpertsConfig:
    return ExpertsConfig(router, inner, read_activation(c, "hidden_act"), **options)


def _shared(c: Any, name: str, inner: int) -> MlpConfig:
    gate_up, activation = (f"{name}.gate_proj", f"{name}.up_proj"), read_activation(c, "hidden_act")
    return MlpConfig(inner, activation, norm=None, gate_up=gate_up, down=f"{name}.down_proj")


def _qwen2_moe(c: Any) -> ModelConfig:
    model = with_mixers(windowed(llama(c), c), qkv_bias=bool(c.qkv_bias), out_bias=False)
    return with_qwen_experts(model, c, c.norm_topk_prob, shared=True)


def _qwen3_moe(c: Any) -> ModelConfig:
    model = with_mixers(windowed(llama(c), c), head_norms=QK_NORMS)
    return with_qwen_experts(model, c, c.norm_topk_prob, shared=False)


def _mixtral(c: Any) -> ModelConfig:
    apart = tuple(f"block_sparse_moe.experts.{{}}.w{number}" for number in (1, 3, 2))
    names = ExpertNames(router=("block_sparse_moe.gate", "mlp.gate"), apart=apart)
    router = Router(c.num_local_experts, c.num_experts_per_tok)
    return _with(windowed(llama(c), c), _experts(c, router, c.intermediate_size, names=names))


def _olmoe(c: Any) -> ModelConfig:
    router = Router(c.num_experts, c.num_experts_per_tok, bool(c.norm_topk_prob))
    model = with_mixers(llama(c), whole_norms=QK_NORMS)
    return _with(model, _experts(c, router, c.intermediate_size))


def _granitemoe(c: Any) -> ModelConfig:
    names = ExpertNames(
        router=("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        gate_up=("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
        down=("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
        apart=(),
    )
    router = Router(c.num_local_experts, c.num_experts_per_tok)
    experts = _experts(c, router, c.intermediate_size, names=names)
    return _with(granite_multipliers(llama(c), c), experts)


def _glm4_moe(c: Any) -> ModelConfig:
    norms, inner = QK_NORMS if c.use_qk_norm else (), c.moe_intermediate_size
    model = with_mixers(llama(c, partial=True), out_bias=False, head_norms=norms)
    router = Router(
        *(c.n_routed_experts, c.num_experts_per_tok, bool(c.norm_topk_prob)),
        sigmoid=True,
        groups=c.n_group,
        chosen_groups=c.topk_group,
        gain=float(c.routed_scaling_factor),
    )
    experts = _experts(c, router, inner, choice_bias="mlp.gate.e_score_correction_bias")
    if c.n_shared_experts:
        shared = _shared(c, "mlp.shared_experts", inner * c.n_shared_experts)
        experts = replace(experts, shared=shared)
    return _with(model, experts, lambda index: index >= c.first_k_dense_replace)


def _gpt_oss(c: Any) -> ModelConfig:
    for option, known in (("swiglu_limit", CLAMP), ("swiglu_alpha", CLAMPED_SLOPE)):
        if (value := getattr(c, option, known)) != known:
            raise ValueError(f"a {option} of {value} is not supported")
    names = ExpertNames(router=("mlp.router",), apart=(), interleaved=True)
    router = Router(c.num_local_experts, c.num_experts_per_tok)
    model = with_mixers(windowed(llama(c), c), sinks="self_attn.sinks")
    return _with(model, ExpertsConfig(router, c.intermediate_size, "clamped", names=names))


FAMILIES: Mapping[str, Family] = {
    "qwen2_moe": Family(("Qwen2MoeForCausalLM",), _qwen2_moe, (), EXPERT_COUNTS),
    "qwen3_moe": Family(("Qwen3MoeForCausalLM",), _qwen3_moe, ("layer_types",), EXPERT_COUNTS),
    "mixtral": Family(
        ("MixtralForCausalLM",), _mixtral, ("attention_bias", "layer_types"), EXPERT_COUNTS
    ),
    "olmoe": Family(("OlmoeForCausalLM",), _olmoe, ("clip_qkv",), EXPERT_COUNTS),
    "granitemoe": Family(("GraniteMoeForCausalLM",), _granitemoe, (), EXPERT_COUNTS),
    "glm4_moe": Family(("Glm4MoeForCausalLM",), _glm4_moe, (), EXPERT_COUNTS),
    "gpt_oss": Family(("GptOssForCausalLM",), _gpt_oss, (), EXPERT_COUNTS),
}
