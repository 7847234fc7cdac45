"""GGUF files for tests, read and written by the `gguf` package."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

FIXTURES = Path(__file__).parents[1] / "generator/models/gguf/fixtures"
QUANTIZED = ["Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K"]
# Where a block keeps its float16 scales, and a size of them that makes weights of about 0.1.
_SCALES = {
    "Q8_0": {0: 1e-3},
    "Q4_0": {0: 2e-2},
    "Q5_0": {0: 1e-2},
    "Q4_K": {0: 3e-4, 2: 2.25e-3},
    "Q5_K": {0: 1.5e-4, 2: 2.3e-3},
    "Q6_K": {208: 6e-5},
}


def read_gguf(path):
    """Metadata, and tensors as (type, the bytes or floats of their rows)."""
    reader = gguf.GGUFReader(path)
    fields = reader.fields.items()
    metadata = {key: it.contents() for key, it in fields if not key.startswith("GGUF.")}
    return metadata, {it.name: (it.tensor_type.name, np.array(it.data)) for it in reader.tensors}


def write_gguf(path, metadata, tensors, **options):
    """The reverse of `read_gguf`. A value of None is left out. Returns the first file."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, stored in tensors.items():
        if stored is not None:
            writer.add_tensor(name, stored[1], raw_dtype=Type[stored[0]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def edited(folder, family="llama", metadata=(), tensors=(), **options):
    """A copy of a fixture, with other values."""
    own_metadata, own_tensors = read_gguf(FIXTURES / f"{family}.gguf")
    changed = own_metadata | dict(metadata), own_tensors | dict(tensors)
    return write_gguf(Path(folder) / "edited.gguf", *changed, **options)


def random_blocks(kind, outputs, inputs, seed=0):
    """Every bit is random, but for the scales."""
    rng = np.random.default_rng(seed)
    weights, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = rng.integers(0, 256, (outputs * inputs // weights, size), dtype=np.uint8)
    for start, scale in _SCALES[kind].items():
        scales = scale * rng.uniform(0.5, 1.5, (len(blocks), 1))
        blocks[:, start : start + 2] = scales.astype("<f2").view(np.uint8)
    return blocks.reshape(outputs, -1)


def tokenizer_metadata(tokenizer, **changes):
    """What llama.cpp's converter writes for a tokenizer of the tokenizers library."""
    model, added = json.loads(tokenizer.to_str())["model"], tokenizer.get_added_tokens_decoder()
    ids = tokenizer.get_vocab()
    names = sorted(ids, key=ids.get)
    kinds = [(3 if added[at].special else 4) if at in added else 1 for at in range(len(names))]
    keys = {"tokens": names, "token_type": kinds}
    if model["byte_fallback"]:
        ranks = {left + right: at for at, (left, right) in reversed([*enumerate(model["merges"])])}
        scores = [-float(ranks.get(name, sys.maxsize)) for name in names]
        keys |= {"model": "llama", "scores": scores}
    else:
        keys |= {"model": "gpt2", "pre": "gpt-2", "merges": [*map(" ".join, model["merges"])]}
    stated = {f"tokenizer.ggml.{key}": value for key, value in (keys | changes).items()}
    return {"general.architecture": "llama"} | stated
