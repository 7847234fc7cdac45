"""Tiny quantized models, whose one layer was packed by each format's own package."""

import hashlib
import json
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file

from tests.support.models import edit_weights, write_model

FIXTURES = Path(__file__).parents[1] / "generator" / "formats" / "fixtures"
SCHEMES = sorted(path.stem for path in FIXTURES.glob("*.safetensors"))
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


def notes(scheme):
    """Its `quantization_config`, its `writer`, and each module's `shapes` and `digests`."""
    with safe_open(FIXTURES / f"{scheme}.safetensors", "pt") as file:
        return json.loads(file.metadata()["notes"])


def digest(weight):
    """Of float32 values. Adding 0 turns -0.0 into 0.0."""
    return hashlib.sha256((weight.contiguous() + 0).numpy().tobytes()).hexdigest()[:16]


def write_quantized_model(folder, scheme="awq", changes=None, **options):
    """A Llama with a vocabulary of 211. `changes` go into its quantization_config."""
    stored = notes(scheme)

    def replace_modules(weights):
        for name in stored["digests"]:
            weights.pop(f"{name}.weight", None)
        weights.update(load_file(FIXTURES / f"{scheme}.safetensors"))

    config = stored["quantization_config"] | (changes or {})
    write_model(folder, **SIZES | options, quantization_config=config)
    return str(edit_weights(folder, replace_modules))
