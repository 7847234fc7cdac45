"""The same weights for llama.cpp, as f16. It is given ids, so the file needs no tokenizer."""

from pathlib import Path

from lockstep._service.hub import fetch
from lockstep_generator.models.config import read_config
from lockstep_generator.models.files import read_json
from lockstep_generator.models.formats.safetensors import SafetensorsCheckpoint, weight_files


def write_gguf(model: str, path: Path) -> Path:
    import gguf

    folder = fetch(model, None)
    fetch(model, None, weight_files(folder))
    c, weights = read_config(model, folder), SafetensorsCheckpoint(model, folder, "float16")
    attention, inner = c.layers[0].mixer, c.layers[0].feed_forward.intermediate_size
    file = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    file.add_tokenizer_model("none")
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
    return path
