"""What a family's config may say that the decoder does not implement is refused by name."""

import json
import shutil

import pytest

from lockstep._service.startup import StartupError
from lockstep_generator.models.config import read_config
from tests.support.families import CONFIGS, PUBLISHED, write_config

GEMMA = CONFIGS["gemma3"]["text_config"]


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen2", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ("mistral", {"model_type": "jamba"}, "jamba"),
        ("mistral", {"num_local_experts": 8}, "num_local_experts"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("mistral", {"sliding_window": 0}, "sliding_window of 0"),
        ("qwen2", {"architectures": ["Qwen2ForRewardModel"]}, "Qwen2ForRewardModel"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention"),
        ("qwen2", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "sliding_window of None"),
        ("qwen3", {"quantization_config": {"quant_method": "hqq"}}, "quant_method"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("phi3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor of 0.5"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("mixtral", {"num_experts_per_tok": 8}, "8 of 7 experts"),
        ("glm4_moe", {"n_group": 5}, "5 equal groups"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("qwen3_next", {"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim"),
        ("qwen3_5_text", {"linear_num_value_heads": 3}, "equal groups"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "relu"}, "hidden_activation relu"),
        ("gemma3_text", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "yarn"),
        ("gemma3", {"text_config": GEMMA | {"attn_logit_softcapping": 5.0}}, "attn_logit_soft"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("gpt2", {"activation_function": "relu"}, "activation_function relu"),
        ("gpt2", {"n_head": 4}, "n_head"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_by_name(tmp_path, family, options, cause):
    with pytest.raises(StartupError, match=cause) as caught:
        read_config("model", write_config(tmp_path, family, **options))
    assert "\n" not in str(caught.value)


def test_end_tokens_beside_a_text_config_come_before_those_within(tmp_path):
    config = read_config("model", write_config(tmp_path, "gemma3", eos_token_id=[1, 106]))
    assert config.end_token_ids == (1, 106)


def test_yarn_lengthens_the_context(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    config = read_config("model", write_config(tmp_path, "qwen2", rope_scaling=yarn))
    assert config.context_length == 1024


@pytest.mark.parametrize("path", PUBLISHED.values(), ids=PUBLISHED)
def test_a_published_config_is_accepted(tmp_path, path):
    stored = json.loads(shutil.copy(path, tmp_path / "config.json").read_bytes())
    layers = stored.get("text_config", stored)["num_hidden_layers"]
    assert len(read_config(path.stem, tmp_path).layers) == layers
