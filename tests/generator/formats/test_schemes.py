"""Each scheme is read as its own package reads it, and anything else is refused by name."""

import json
from pathlib import Path

import pytest
import torch

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.sources import Dense, dequantized
from lockstep_generator.models.config import read_config
from lockstep_generator.models.formats.safetensors import SafetensorsCheckpoint
from tests.support.models import edit_weights, write_model
from tests.support.schemes import SCHEMES, digest, notes, write_quantized_model

LAYER = "model.layers.0"
Q = f"{LAYER}.self_attn.q_proj"


def digests(folder, scheme):
    checkpoint = SafetensorsCheckpoint("model", Path(folder))
    return {
        name: digest(dequantized(checkpoint.matrix(f"{name}.weight", *shape)))
        for name, shape in notes(scheme)["shapes"].items()
    }


def refusal(load):
    with pytest.raises(StartupError) as caught:
        load()
    assert "\n" not in str(caught.value)
    return str(caught.value)


def group(**weights):
    stored = {"num_bits": 4, "strategy": "group", "group_size": 32} | weights
    return {"config_groups": {"g": {"targets": ["Linear"], "weights": stored}}}


def change(part, function):
    return lambda weights: weights.update({f"{Q}.{part}": function(weights.get(f"{Q}.{part}"))})


def drop(part):
    return lambda weights: weights.pop(f"{Q}.{part}")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_weight_is_exactly_what_its_package_dequantizes(tmp_path, scheme):
    assert digests(write_quantized_model(tmp_path, scheme), scheme) == notes(scheme)["digests"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_size_is_known_before_any_weight_is_read(tmp_path, scheme):
    checkpoint = SafetensorsCheckpoint("model", Path(write_quantized_model(tmp_path, scheme)))
    assert (checkpoint.parameters, checkpoint.dtype) == (57920, torch.bfloat16)
    shapes = notes(scheme)["shapes"]
    sources = [checkpoint.matrix(f"{name}.weight", *shape) for name, shape in shapes.items()]
    quantized = sum(it.values.numel() for it in sources)
    held = 2 * (checkpoint.parameters - quantized)
    for it in sources:
        tables = (it.scales, getattr(it, "offsets", None))
        held += it.values.numel() * it.encoding.bits // 8
        held += sum(table.nbytes for table in tables if table is not None)
    assert checkpoint.weight_bytes == pytest.approx(held, rel=0.06)


def test_an_ignored_module_stays_as_it_is(tmp_path):
    folder = Path(write_quantized_model(tmp_path, "ct_int4_group_ignore"))
    weight = SafetensorsCheckpoint("model", folder).matrix(f"{LAYER}.mlp.down_proj.weight", 64, 96)
    assert isinstance(weight, Dense)


@pytest.mark.parametrize(
    ("scheme", "changes", "edit"),
    [
        ("awq", {"version": "GEMM", "backend": "autoawq", "modules_to_not_convert": None}, None),
        ("gptq_int4", {"sym": None, "dynamic": {"-:.*lm_head": {}}, "damp_percent": 0.1}, None),
        ("gptq_int4", {}, drop("g_idx")),
        ("gptq_int4", {}, change("bias", lambda _: torch.zeros(64))),
        ("gptq_v2_int4", {"checkpoint_format": None, "format": "gptq_v2"}, None),
        ("ct_fp8_tensor", {"quant_method": "fp8", "activation_scheme": "static"}, None),
        ("ct_fp8_tensor", {"quant_method": "fp8"}, change("weight_scale", torch.squeeze)),
        ("ct_fp8_tensor", {"quant_method": "fp8"}, change("weight_scale", lambda s: s.repeat(64))),
        ("ct_int8_unpacked", {}, change("weight_zero_point", lambda _: torch.zeros(64, 1).char())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_spellings_give_the_same_weights(tmp_path, scheme, changes, edit):
    folder = write_quantized_model(tmp_path, scheme, changes)
    edit_weights(folder, edit or len)
    assert digests(folder, scheme) == notes(scheme)["digests"]


def test_a_scheme_within_a_text_config_counts(tmp_path):
    path = Path(write_quantized_model(tmp_path, "awq"), "config.json")
    path.write_text(json.dumps({"text_config": json.loads(path.read_text())}))
    assert digests(tmp_path, "awq") == notes("awq")["digests"]


@pytest.mark.parametrize(
    ("scheme", "changes", "cause"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, '"bitsandbytes" as quantization_config.quant_'),
        ("awq", {"quant_method": None}, "null as quantization_config.quant_method"),
        ("awq", {"version": "gemv"}, '"gemv" as quantization_config.version'),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"zero_point": False}, "zero_point"),
        ("awq", {"bits": 8}, "8 as quantization_config.bits"),
        ("awq", {"group_size": 16}, "16 as quantization_config.group_size"),
        ("awq", {"group_size": "128"}, "group_size"),
        ("gptq_int4", {"bits": 3}, "3 as quantization_config.bits"),
        ("gptq_int4", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq_int4", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq_int4", {"pack_dtype": "int16"}, "pack_dtype"),
        ("gptq_int4", {"dynamic": {"+:.*mlp": {"bits": 8}}}, "dynamic"),
        ("gptq_int4", {"adapter": {"rank": 8}}, "adapter"),
        ("fp8_block", {"fmt": "e5m2"}, "e5m2"),
        ("fp8_block", {"weight_block_size": [128, 16]}, "weight_block_size"),
        ("fp8_block", {"weight_block_size": [128]}, "weight_block_size"),
        ("ct_mixed", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("ct_mixed", {"format": "dense"}, '"dense" as quantization_config.format'),
        ("ct_mixed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct_mixed", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("ct_mixed", {"config_groups": {"W4A16": ["Linear"]}}, "W4A16 is not a JSON object"),
        ("ct_mixed", {"config_groups": {"g": {"targets": ["re:("], "weights": {}}}}, "targets"),
        ("ct_mixed", group(num_bits=2), "2 as quantization_config.config_groups.g.weights.num_b"),
        ("ct_mixed", group(type="float"), "num_bits"),
        ("ct_mixed", group(type="float", num_bits=8, symmetric=False), "symmetric"),
        ("ct_mixed", group(type="codebook"), "codebook"),
        ("ct_mixed", group(strategy="tensor_group"), "tensor_group"),
        ("ct_mixed", group(dynamic=True), "weights.dynamic"),
        ("ct_mixed", group(sub_block_structure=[1, 8]), "sub_block_structure"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_is_refused_by_name_from_the_config_alone(tmp_path, scheme, changes, cause):
    Path(write_quantized_model(tmp_path, scheme, changes), "model.safetensors").unlink()
    assert cause in refusal(lambda: read_config("model", tmp_path))


@pytest.mark.parametrize(
    ("scheme", "changes", "edit", "cause"),
    [
        ("awq", {"quant_method": "gptq"}, None, "q_proj.qweight is torch.int32 [64, 8]"),
        ("awq", {"group_size": 64}, None, "q_proj.qzeros is torch.int32 [2, 8]"),
        ("awq", {}, drop("qzeros"), "lack model.layers.0.self_attn.q_proj.qzeros"),
        ("awq", {}, drop("qweight"), "q_proj.qweight is missing"),
        ("awq", {}, change("scales", lambda it: it / 0), "scales holds an infinity"),
        ("awq", {}, change("weight", lambda _: torch.ones(64, 64)), "beside a weight that is not"),
        ("awq", {}, change("pre_quant_scale", lambda _: torch.ones(64)), "pre_quant_scale is no"),
        ("gptq_int4", {"quant_method": "awq"}, None, "g_idx is no tensor of the awq scheme"),
        ("gptq_int4", {"bits": 8}, None, "qweight is torch.int32 [8, 64]"),
        ("gptq_int4", {"checkpoint_format": "gptq_v2"}, None, "qzeros is not what the config's"),
        ("gptq_v2_int4", {"sym": True}, None, "qzeros is not what the config's"),
        ("gptq_int4", {}, change("g_idx", torch.zeros_like), "g_idx does not put the inputs"),
        ("gptq_v2_int8_act_order", {}, drop("g_idx"), "g_idx is missing"),
        ("fp8_block", {"weight_block_size": [32, 32]}, None, "weight_scale_inv is torch.float32"),
        ("fp8_block", {"weight_block_size": None}, None, "weight_scale_inv is torch.float32"),
        ("fp8_block", {}, drop("weight_scale_inv"), "q_proj.weight_scale_inv"),
        ("fp8_block", {}, change("weight_scale", lambda _: torch.ones(4, 2)), "only one can"),
        ("fp8_block", {}, change("weight", lambda it: it.bfloat16()), "beside a weight that"),
        ("fp8_block", {}, change("weight", lambda it: it.to(torch.float8_e5m2)), "float8_e5m2"),
        ("fp8_block", {}, change("weight", lambda it: it.fill_(torch.nan)), "weight holds a NaN"),
        ("ct_int4_group_zeros", group(), None, "weight_zero_point is not 0"),
        ("ct_int4_group_zeros", {}, drop("weight_zero_point"), "q_proj.weight_zero_point"),
        ("ct_int4_group_zeros", {}, change("weight_shape", lambda it: it - 1), "is [63, 63]"),
        ("ct_int4_act_order", {}, drop("weight_g_idx"), "weight_g_idx is missing"),
        ("ct_int8_unpacked", group(strategy="channel"), None, "do not fit in 4 bits"),
        ("ct_int8_unpacked", {"config_groups": {}}, None, "none of the config_groups targets it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_weights_that_are_not_as_the_config_says(workshop, tmp_path, scheme, changes, edit, cause):
    folder = edit_weights(write_quantized_model(tmp_path, scheme, changes), edit or len)
    assert cause in refusal(lambda: workshop.models(model=folder))


@pytest.mark.parametrize("scheme", ["awq", "fp8_block", "ct_int8_unpacked"])
def test_quantized_weights_need_their_config(workshop, tmp_path, scheme):
    path = Path(write_quantized_model(tmp_path, scheme), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": None}))
    assert "has no quantization_config" in refusal(lambda: workshop.models(model=str(tmp_path)))


def test_a_truncated_file_is_refused(workshop, tmp_path):
    path = Path(write_quantized_model(tmp_path), "model.safetensors")
    path.write_bytes(path.read_bytes()[:-100])
    assert "cannot be read" in refusal(lambda: workshop.models(model=str(tmp_path)))


def test_a_model_that_was_dequantized_and_kept_its_config_is_a_16_bit_one(workshop, tmp_path):
    write_model(tmp_path, quantization_config=notes("fp8_block")["quantization_config"])
    assert workshop.models(model=str(tmp_path)).fingerprint == workshop.models().fingerprint
