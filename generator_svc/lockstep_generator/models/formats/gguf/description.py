"""A GGUF model's description, from its metadata. What is not understood is refused by name.

The metadata is put in transformers' terms, so that each family is still described in one place.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from lockstep._service.gguf.model import GgufModel
from lockstep_generator.kernels.sources import dequantized
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.models.families import FAMILIES
from lockstep_generator.models.formats.gguf.tensors import read_tensor

# By architecture. Mistral's files say "llama", and Llama is Mistral with no window.
_FAMILIES: Mapping[str, str] = {
    "llama": "mistral",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "phi3": "phi3",
    "gemma3": "gemma3_text",
    "gpt2": "gpt2",
}
# Keys that change nothing, unless they are read.
_HARMLESS = (
    "vocab_size",
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
    "use_parallel_residual",  # llama.cpp reads it for none of these architectures.
)
ROPE_FACTORS = "rope_freqs.weight"
_GEMMA_27B_LAYERS = 62


class _Options:
    """The architecture's own keys. It remembers which were asked for."""

    def __init__(self, model: GgufModel) -> None:
        self.model, self._prefix, self._asked = model, f"{model.architecture}.", set(_HARMLESS)

    def key(self, name: str) -> str:
        self._asked.add(name)
        return self._prefix + name

    def size(self, name: str, default: int | None = None) -> int:
        """With a default, zero also means that."""
        key = self.key(name)
        if default is not None and not self.model.get(key, 0):
            return default
        if (value := self.model.require(key, int)) < 1:
            raise ValueError(f"{key} is {value}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        key = self.key(name)
        if default is not None and not self.model.get(key, 0.0):
            return default
        if not 0 < (value := self.model.require(key, float)) < math.inf:
            raise ValueError(f"{key} is {value}")
        return float(str(np.float32(value)))  # The decimal that was rounded to float32.

    def refuse_the_rest(self) -> None:
        for key, value in self.model.metadata.items():
            name = key.removeprefix(self._prefix)
            if name != key and value and name not in self._asked:
                raise self.model.refusal(f"sets {key}, which is not supported")


def describe(model: GgufModel) -> ModelConfig:
    """With no end tokens, which are the vocabulary's to say."""
    if model.architecture not in _FAMILIES:
        raise model.refusal(
            f"has the architecture {model.architecture!r}, and only these are supported: "
            f"{', '.join(_FAMILIES)}"
        )
    try:
        options = _Options(model)
        stated = _common(options)
        stated |= (
            _gpt2(options, stated) if model.architecture == "gpt2" else _rotary(options, stated)
        )
        options.refuse_the_rest()
        config = FAMILIES[_FAMILIES[model.architecture]].describe(SimpleNamespace(**stated))
        config = _with_rope_factors(config, model)
    except ValueError as error:
        raise model.refusal(f"cannot be used ({error})") from error
    # Gemma's norms are stored with their offset added.
    return replace(config, norm=replace(config.norm, offset=0.0))


def _common(options: _Options) -> dict[str, Any]:
    model, layers = options.model, options.size("block_count")
    if layers > len(model.tensors):
        raise ValueError(f"it has {len(model.tensors)} tensors for {layers} layers")
    if not model.get(options.key("attention.causal"), True):
        raise ValueError("its attention is not causal")
    return {
        "vocab_size": len(model.array("tokenizer.ggml.tokens", str)),
        "hidden_size": options.size("embedding_length"),
        "intermediate_size": options.size("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": options.size("attention.head_count"),
        "max_position_embeddings": options.size("context_length"),
        "tie_word_embeddings": "output.weight" not in model.tensors,
    }


def _gpt2(options: _Options, common: Mapping[str, Any]) -> dict[str, Any]:
    heads = common["num_attention_heads"]
    if options.size("attention.head_count_kv", heads) != heads:
        raise ValueError("GPT-2 has no grouped-query attention")
    return {
        "n_embd": common["hidden_size"],
        "n_inner": common["intermediate_size"],
        "n_layer": common["num_hidden_layers"],
        "n_head": heads,
        "n_positions": common["max_position_embeddings"],
        "layer_norm_epsilon": options.number("attention.layer_norm_epsilon"),
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    }


def _rotary(options: _Options, common: Mapping[str, Any]) -> dict[str, Any]:
    model, heads = options.model, common["num_attention_heads"]
    head_dim = options.size("attention.key_length", common["hidden_size"] // heads)
    if not 0 < head_dim <= 2**16:
        raise ValueError(f"its heads have {head_dim} dimensions")
    for name in ("attention.value_length", "rope.dimension_count"):
        if options.size(name, head_dim) != head_dim:
            raise ValueError(f"{options.key(name)} is not the size of a head")
    stated = {
        "head_dim": head_dim,
        "num_key_value_heads": options.size("attention.head_count_kv", heads),
        "rms_norm_eps": options.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(options),
        "attention_bias": "blk.0.attn_output.bias" in model.tensors,
        "hidden_act": "silu",
        "sliding_window": None,
    }
    if model.architecture not in ("qwen2", "qwen3"):  # No key says which of Qwen's layers slide.
        stated["sliding_window"] = options.size("attention.sliding_window", 0) or None
    if model.architecture == "gemma3":
        stated |= _gemma3(options, {**common, **stated})
    return stated


def _gemma3(options: _Options, stated: Mapping[str, Any]) -> dict[str, Any]:
    layers, pattern = stated["num_hidden_layers"], "attention.sliding_window_pattern"
    if isinstance(options.model.metadata.get(options.key(pattern)), list):
        slides = options.model.array(options.key(pattern), bool)
    else:
        period = options.size(pattern, 6)
        slides = [(index + 1) % period > 0 for index in range(layers)]
    if len(slides) != layers:
        raise ValueError(f"{options.key(pattern)} does not fit its layers")
    windowed = stated["sliding_window"] is not None
    # No key holds the scale of the scores. As in llama.cpp, the one size that differs is known by
    # its depth.
    width = stated["hidden_size"] // stated["num_attention_heads"]
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": width if layers == _GEMMA_27B_LAYERS else stated["head_dim"],
        "layer_types": [f"{'sliding' if it and windowed else 'full'}_attention" for it in slides],
        "rope_parameters": {
            "full_attention": stated["rope_parameters"],
            "sliding_attention": {"rope_theta": options.number("rope.freq_base_swa", 10_000.0)},
        },
    }


def _rope(options: _Options) -> dict[str, Any]:
    model = options.model
    rope: dict[str, Any] = {"rope_theta": options.number("rope.freq_base", 10_000.0)}
    factor = options.number("rope.scaling.factor", options.number("rope.scale_linear", 1.0))
    kind = model.get(options.key("rope.scaling.type"), "linear")
    if "rope_factors_long.weight" in model.tensors:
        kind = "longrope"
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"{kind} rope scaling is not supported")
    if kind != "none" and factor != 1:
        rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rope |= {
            "original_max_position_embeddings": options.size(
                "rope.scaling.original_context_length"
            ),
            "beta_fast": options.number("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": options.number("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": model.get(options.key("rope.scaling.yarn_truncate"), True),
        }
    return rope


def _with_rope_factors(config: ModelConfig, model: GgufModel) -> ModelConfig:
    """Llama 3's scaling is stored as a divisor for each frequency."""
    if (stored := model.tensors.get(ROPE_FACTORS)) is None:
        return config
    plain = np.array(config.rotary_frequencies[0])
    if model.architecture != "llama" or stored.shape != plain.shape:
        raise ValueError(f"{ROPE_FACTORS} does not fit its heads")
    factors = dequantized(read_tensor(stored))[0].numpy()
    if not (factors > 0).all():
        raise ValueError(f"{ROPE_FACTORS} is not positive")
    slowed = (plain / factors).astype(np.float32)
    return replace(config, rotary_frequencies=(tuple(slowed.tolist()),))
