"""A SmolLM2 model as GGUF, quantized by llama.cpp's own quantizer."""

import ctypes
from pathlib import Path

from transformers import AutoTokenizer

from lockstep._service.hub import fetch
from lockstep_generator.models.config import read_config
from lockstep_generator.models.files import read_json
from lockstep_generator.models.formats.safetensors import SafetensorsCheckpoint, weight_files


def gguf_file(model: str, kind: str, folder: Path) -> Path:
    """`kind` is f16, q8_0, q4_k_m or the like. A file that the folder has is not made again."""
    path = folder / f"{model.rpartition('/')[2]}-{kind}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        if kind == "f16":
            _write_f16(model, unfinished)
        else:
            _quantize(gguf_file(model, "f16", folder), kind, unfinished)
        unfinished.rename(path)
    return path


def _quantize(source: Path, kind: str, path: Path) -> None:
    import llama_cpp

    how = llama_cpp.llama_model_quantize_default_params()
    how.ftype = getattr(llama_cpp, "LLAMA_FTYPE_MOSTLY_" + kind.upper())
    if status := llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(how)):
        raise RuntimeError(f"llama.cpp's quantizer failed with status {status}")


def _add_tokenizer(file, folder: Path) -> None:
    import gguf

    tokenizer = AutoTokenizer.from_pretrained(folder)
    kinds = [gguf.TokenType.NORMAL] * len(tokenizer)
    for token in tokenizer.added_tokens_decoder:
        kinds[token] = gguf.TokenType.CONTROL
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    file.add_token_types(kinds)
    file.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(file, quiet=True)


def _write_f16(model: str, path: Path) -> None:
    import gguf

    folder = fetch(model, None)
    fetch(model, None, weight_files(folder))
    c, weights = read_config(model, folder), SafetensorsCheckpoint(model, folder, "float16")
    attention, inner = c.layers[0].mixer, c.layers[0].feed_forward.intermediate_size
    file = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    _add_tokenizer(file, folder)
    for key, value in {
        "vocab_size": c.vocab_size,
        "context_length": c.context_length,
        "embedding_length": c.hidden_size,
        "feed_forward_length": inner,
        "block_count": len(c.layers),
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "rope.dimension_count": attention.head_dim,
    }.items():
        file.add_uint32(f"llama.{key}", value)
    file.add_float32("llama.rope.freq_base", read_json(folder / "config.json")["rope_theta"])
    file.add_float32("llama.attention.layer_norm_rms_epsilon", c.norm.epsilon)

    def copy(theirs, ours, *shape, rotated=False):
        tensor = weights.read(f"{ours}.weight", *shape)
        if rotated:  # llama.cpp turns neighbouring dimensions, where we turn a head's two halves.
            tensor = (
                tensor.unflatten(0, (-1, 2, attention.head_dim // 2)).swapaxes(1, 2).flatten(0, 2)
            )
        file.add_tensor(f"{theirs}.weight", tensor.numpy())

    hidden = c.hidden_size
    queries, keys = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    copy("token_embd", "model.embed_tokens", c.vocab_size, hidden)
    copy("output_norm", "model.norm", hidden)
    if not c.embedding.tied:
        copy("output", "lm_head", c.vocab_size, hidden)
    for index in range(len(c.layers)):
        for theirs, ours, *shape in (
            ("attn_norm", "input_layernorm", hidden),
            ("attn_q", "self_attn.q_proj", queries, hidden),
            ("attn_k", "self_attn.k_proj", keys, hidden),
            ("attn_v", "self_attn.v_proj", keys, hidden),
            ("attn_output", "self_attn.o_proj", hidden, queries),
            ("ffn_norm", "post_attention_layernorm", hidden),
            ("ffn_gate", "mlp.gate_proj", inner, hidden),
            ("ffn_up", "mlp.up_proj", inner, hidden),
            ("ffn_down", "mlp.down_proj", hidden, inner),
        ):
            names = f"blk.{index}.{theirs}", f"model.layers.{index}.{ours}"
            copy(*names, *shape, rotated=theirs in ("attn_q", "attn_k"))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
