"""What of a model's description enters its fingerprint.

A field enters by its name, and only where it is off its default. So a new option changes the
fingerprint of each model that uses it, and of no other, with no edit here.

The first fingerprints hashed one flat record, and users keep them. So a model that this record
describes in full is still hashed that way. The record is frozen: add nothing to it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from lockstep_generator.models.blocks.attention import AttentionConfig
from lockstep_generator.models.blocks.mlp import MlpConfig
from lockstep_generator.models.description import LayerConfig, ModelConfig

_FLAT_FIELDS: Mapping[str, str] = {
    "ModelConfig": "vocab_size hidden_size context_length embedding layers norm "
    "rotary_frequencies layout end_token_ids",
    "Layout": "roots layers final_norm transposed",
    "EmbeddingConfig": "tied scale tokens positions head",
    "NormConfig": "epsilon layer_norm offset",
    "LayerConfig": "mixer feed_forward",
    "AttentionConfig": "heads kv_heads head_dim window rotary_table score_scale scale_by_depth "
    "qkv_bias out_bias norm qkv head_norms out post_norm",
    "MlpConfig": "intermediate_size activation gated bias norm gate_up down post_norm",
}


def identity(config: ModelConfig) -> str:
    """Differs between two descriptions that may give other bits from the same weights."""
    config = replace(config, context_length=0)  # A limit, which moves no bit.
    return _flat_record(config) if _is_flat(config) else _written(config)


def vectors_hashed_first(layer: LayerConfig, hidden_size: int) -> list[tuple[str, int]]:
    """Keys and widths. Weights are hashed as they are read, which is block by block but for these:
    in released fingerprints, a layer with two post-norms starts with its optional norms."""
    if not (isinstance(layer.mixer, AttentionConfig) and isinstance(layer.feed_forward, MlpConfig)):
        return []
    post_norms = layer.mixer.post_norm, layer.feed_forward.post_norm
    if not all(post_norms):
        return []
    per_head = [(f"{name}.weight", layer.mixer.head_dim) for name in layer.mixer.head_norms]
    return per_head + [(f"{name}.weight", hidden_size) for name in post_norms]


def _in_use(part: Any) -> dict[str, Any]:
    """The fields that are off their defaults. Moving one within its class changes nothing."""
    values = ((field, getattr(part, field.name)) for field in fields(part))
    return dict(sorted((field.name, value) for field, value in values if value != field.default))


def _written(value: Any) -> str:
    if is_dataclass(value):
        options = ", ".join(f"{name}={_written(it)}" for name, it in _in_use(value).items())
        return f"{type(value).__name__}({options})"
    if isinstance(value, tuple):
        return f"({', '.join(map(_written, value))})"
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    raise TypeError(f"A description cannot hold a {type(value).__name__}: its text is not stable.")


def _parts(value: Any) -> Iterator[Any]:
    """Every description within this value, itself included."""
    if is_dataclass(value):
        yield value
        value = tuple(vars(value).values())
    if isinstance(value, tuple):
        for item in value:
            yield from _parts(item)


def _is_flat(config: ModelConfig) -> bool:
    """Whether it uses only the record's fields, in layers that differ only in sliding or not."""
    for part in _parts(config):
        known = _FLAT_FIELDS.get(type(part).__name__)
        if known is None or not _in_use(part).keys() <= set(known.split()):
            return False
    first, last_table = config.layers[0], len(config.rotary_frequencies) - 1
    mixers = config.blocks(AttentionConfig)
    full = replace(mixers[0], window=None, rotary_table=0)
    sliding = replace(mixers[0], window=_window(config), rotary_table=last_table)
    return last_table < 2 and all(
        layer == replace(first, mixer=sliding if mixer.window else full)
        for layer, mixer in zip(config.layers, mixers, strict=True)
    )


def _window(config: ModelConfig) -> int | None:
    return next((it.window for it in config.blocks(AttentionConfig) if it.window), None)


def _flat_record(config: ModelConfig) -> str:
    attention, mlp = config.blocks(AttentionConfig)[0], config.blocks(MlpConfig)[0]
    embedding, layout, norm = config.embedding, config.layout, config.norm
    post_norms = attention.post_norm, mlp.post_norm
    names = {
        "roots": layout.roots,
        "heads": embedding.head,
        "embedding": embedding.tokens,
        "positions": embedding.positions,
        "final_norm": layout.final_norm,
        "layers": layout.layers,
        "attention_norm": attention.norm,
        "qkv": attention.qkv,
        "head_norms": attention.head_norms,
        "attention_out": attention.out,
        "mlp_norm": mlp.norm,
        "gate_up": mlp.gate_up,
        "down": mlp.down,
        "post_norms": post_norms if any(post_norms) else (),
        "transposed": layout.transposed,
    }
    biases = {
        "qkv": attention.qkv_bias,
        "attention_out": attention.out_bias,
        "gate_up": mlp.bias,
        "down": mlp.bias,
    }
    frequencies, *sliding_frequencies = config.rotary_frequencies
    shape = (
        *(config.vocab_size, config.hidden_size, mlp.intermediate_size, len(config.layers)),
        *(attention.heads, attention.kv_heads, attention.head_dim, norm.epsilon, frequencies),
        *(embedding.tied, config.context_length, config.end_token_ids),
    )
    options = (
        *(embedding.scale, norm.layer_norm, norm.offset, mlp.activation, mlp.gated),
        tuple(role for role, biased in biases.items() if biased),
        *(attention.score_scale, attention.scale_by_depth, _window(config)),
        tuple(index for index, it in enumerate(config.blocks(AttentionConfig)) if it.window),
        sliding_frequencies[0] if sliding_frequencies else None,
    )
    named = ", ".join(f"{role}={name!r}" for role, name in names.items())
    return f"({', '.join([*map(repr, shape), f'Layout({named})', *map(repr, options)])})"
