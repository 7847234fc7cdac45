"""A fingerprint follows all that a model uses, and nothing that it does not."""

import contextlib
import functools
import json
from dataclasses import field, fields, is_dataclass, make_dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lockstep_generator.models.config import read_config
from lockstep_generator.models.identity import identity
from lockstep_generator.startup import loading
from tests.support.families import write_config

# What the first release computed for these configs, with the stand-ins that the test below has.
RELEASED = json.loads(Path(__file__).with_name("released_fingerprints.json").read_text())
PARTS = ["ModelConfig", "Layout", "EmbeddingConfig", "NormConfig", "LayerConfig"]
PARTS += ["AttentionConfig", "MlpConfig"]


@pytest.fixture(params=["llama", "gemma3", "gpt2"])
def config(request, tmp_path):
    return read_config("model", write_config(tmp_path, request.param))


def with_new_field(value, part, setting=0.0, name="soft_cap"):
    """The description as it would be if the class `part` gained a field whose default is 0."""
    if isinstance(value, tuple):
        return tuple(with_new_field(item, part, setting, name) for item in value)
    if not is_dataclass(value):
        return value
    kind = type(value)
    values = {key: with_new_field(it, part, setting, name) for key, it in vars(value).items()}
    if kind.__name__ == part:
        kind, values = _extended(kind, name), values | {name: setting}
    return kind(**values)


@functools.cache
def _extended(kind, name):
    new = (name, float, field(default=0.0))
    return make_dataclass(kind.__name__, [new], bases=(kind,), frozen=True)


def each_change(value):
    """Copies of a description that differ from it in one value."""
    if is_dataclass(value):
        for name in (it.name for it in fields(value) if it.name != "context_length"):
            for other in each_change(getattr(value, name)):
                with contextlib.suppress(ValueError):  # Such as for heads in unequal groups.
                    yield replace(value, **{name: other})
    elif isinstance(value, tuple) and value:
        for at, item in enumerate(value):
            yield from ((*value[:at], other, *value[at + 1 :]) for other in each_change(item))
        yield (*value, value[-1])
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, int | float):
        yield from {1, value + 1, 2 * value} - {value}
    else:
        yield {(): (7,), None: 7}.get(value, f"{value}s")


@pytest.mark.parametrize("case", RELEASED, ids=lambda case: case["fingerprint"])
def test_released_fingerprints_stand(case, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "NUMERICS_VERSION", 2)
    monkeypatch.setattr(loading, "llguidance_version", lambda: "1")
    kernels = SimpleNamespace(name="kernels", cache_dtype=lambda _: torch.float16)
    config = read_config("model", write_config(tmp_path, case["family"], **case["options"]))
    assert loading.fingerprint(kernels, config, torch.bfloat16, "digest") == case["fingerprint"]


@pytest.mark.parametrize("part", PARTS)
def test_a_new_field_counts_only_where_it_is_used(config, part):
    assert identity(with_new_field(config, part)) == identity(config)
    used = {identity(with_new_field(config, part, setting)) for setting in (30.0, 50.0)}
    assert len(used | {identity(config)}) == 3


@pytest.mark.parametrize("part", ["ModelConfig", "AttentionConfig", "MlpConfig"])
def test_a_model_that_uses_one_new_field_ignores_the_next(config, part):
    newer = with_new_field(config, "MlpConfig", 30.0)
    assert identity(with_new_field(newer, part, name="sinks")) == identity(newer)


def test_every_value_counts(config):
    """In any one layer, in all layers at once, and in a model with a new field too."""
    one_layer = replace(config, layers=config.layers[:1])
    for model in (config, one_layer, with_new_field(config, "NormConfig", 1.0)):
        changed = [identity(each) for each in each_change(model)]
        assert len(changed) > 40
        assert len({identity(model), *changed}) == 1 + len(changed)


def test_a_new_kind_of_block_counts(config):
    mlp = config.layers[0].feed_forward
    experts = make_dataclass("ExpertsConfig", [], bases=(type(mlp),), frozen=True)(**vars(mlp))
    layers = tuple(replace(layer, feed_forward=experts) for layer in config.layers)
    assert identity(replace(config, layers=layers)) != identity(config)


def test_the_context_length_does_not_count(config):
    assert identity(replace(config, context_length=99)) == identity(config)


def test_a_value_whose_text_may_vary_is_refused(config):
    with pytest.raises(TypeError, match="cannot hold a frozenset"):
        identity(with_new_field(config, "Layout", frozenset("ab")))
