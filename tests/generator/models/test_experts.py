"""How experts are stored and quantized, and the routing that a request gets back."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lockstep._service.startup import StartupError
from lockstep.errors import InvalidRequestError
from lockstep_generator.data.request import Request
from lockstep_generator.kernels.sources import dequantized
from lockstep_generator.models.formats.checkpoint import Stack
from lockstep_generator.models.formats.safetensors import SafetensorsCheckpoint
from tests.support.engines import random_ids, random_requests, run, run_one
from tests.support.families import write_config, write_family
from tests.support.models import edit_weights
from tests.support.reference import error_of, reference

PROMPT = random_ids(random.Random(0), 40)
REQUEST = Request(PROMPT, max_tokens=5, ignore_eos=True, logprobs=5, prompt_logprobs=5)
MXFP4 = {"hidden_size": 96, "intermediate_size": 64}


def experts_of(answer):
    return [token.experts for token in answer.prompt_tokens + answer.tokens]


def close_logprobs(answer, other):
    """Rounded activations move a logprob, and by more where they change its routing."""
    pairs = zip(answer.prompt_tokens, other.prompt_tokens, strict=True)
    return torch.tensor([abs(a.logprob - b.logprob) for a, b in pairs]).median() < 0.15


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe"])
def test_both_stored_forms_are_one_model(workshop, tmp_path, family, quantize):
    model = write_family(tmp_path, family)
    before = workshop.engine(model=model, quantize=quantize)
    file, in_memory = Path(model) / "model.safetensors", reference(model).state_dict()
    assert load_file(file).keys() != in_memory.keys()
    save_file({key: it.clone() for key, it in in_memory.items()}, file)
    after = workshop.engine(model=model, quantize=quantize)
    assert after.fingerprint == before.fingerprint
    assert run_one(after, REQUEST).bits == run_one(before, REQUEST).bits


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next"])
def test_quantized_experts_stay_close_and_keep_the_promise(workshop, tmp_path, family):
    model, requests = write_family(tmp_path, family), random_requests(random.Random(0), 8)
    plain = workshop.engine(model=model, quantize="int8", no_prefix_cache=True, threads=1)
    assert close_logprobs(run_one(plain, REQUEST), run_one(workshop.engine(model=model), REQUEST))
    engine = workshop.engine(model=model, quantize="int8", draft=model, speculate=3)
    assert [it.bits for it in run(engine, requests)] == [run_one(plain, it).bits for it in requests]


def test_experts_that_are_stored_quantized_one_by_one(workshop, tmp_path):
    def to_float8(weights):
        for key in [key for key in weights if ".experts." in key]:
            scale = weights[key].abs().max() / 448
            weights[f"{key}_scale"] = scale
            weights[key] = (weights[key] / scale).to(torch.float8_e4m3fn)

    def decode(weights):
        for key in [key for key in weights if key.endswith("_scale")]:
            weights[key[:-6]] = weights[key[:-6]].float() * weights.pop(key)

    model = str(edit_weights(write_family(tmp_path, "qwen2_moe"), to_float8))
    write_config(model, "qwen2_moe", quantization_config={"quant_method": "fp8"})
    answer = run_one(workshop.engine(model=model), REQUEST)
    write_config(edit_weights(model, decode), "qwen2_moe")
    assert error_of(answer, model, PROMPT) < 1e-3


def write_mxfp4(folder, exponent=None):
    """A model in MXFP4, and beside it the floats that transformers decodes it to."""
    generator, method = torch.Generator().manual_seed(0), {"quant_method": "mxfp4"}
    packed, decoded = {}, {}
    floats = write_family(folder / "floats", "gpt_oss", **MXFP4)
    for key, weight in load_file(Path(floats) / "model.safetensors").items():
        if weight.ndim == 3:
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks = torch.randint(256, (*shape, 16), generator=generator).byte()
            scales = torch.randint(121, 124, shape, generator=generator).byte()
            decoded[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            packed[f"{key}_blocks"] = blocks
            packed[f"{key}_scales"] = scales.fill_(exponent) if exponent else scales

    def pack(weights):
        weights.update(packed)
        for key in decoded:
            del weights[key]

    model = write_family(folder / "packed", "gpt_oss", **MXFP4)
    write_config(model, "gpt_oss", **MXFP4, quantization_config=method)
    return str(edit_weights(model, pack)), str(edit_weights(floats, lambda it: it.update(decoded)))


def test_mxfp4_is_read_as_transformers_decodes_it(workshop, tmp_path):
    packed, floats = write_mxfp4(tmp_path)
    key, form = "model.layers.1.mlp.experts.gate_up_proj", Stack(7, 2, 64, 96, interleaved=True)
    ours, theirs = (SafetensorsCheckpoint(it, Path(it)).stack(key, form) for it in (packed, floats))
    assert all(dequantized(a).equal(b.values) for a, b in zip(ours, theirs, strict=True))
    assert close_logprobs(*(run_one(workshop.engine(model=it), REQUEST) for it in (packed, floats)))


def test_a_scale_that_is_nan_is_refused(workshop, tmp_path):
    with pytest.raises(StartupError, match="gate_up_proj_scales has a scale that is NaN"):
        workshop.models(model=write_mxfp4(tmp_path, exponent=255)[0])


def test_a_missing_expert_is_named(workshop, tmp_path):
    key = "model.layers.1.mlp.experts.6.up_proj.weight"
    model = edit_weights(write_family(tmp_path, "olmoe"), lambda weights: weights.pop(key))
    with pytest.raises(StartupError, match=f"lack {key}"):
        workshop.models(model=str(model))


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_next"])
def test_the_routed_experts_are_transformers(workshop, tmp_path, family):
    model = write_family(tmp_path, family)
    answer = run_one(workshop.engine(model=model), replace(REQUEST, return_routed_experts=True))
    assert error_of(answer, model, PROMPT) < 1e-3
    theirs, seen = reference(model), []
    for name, module in theirs.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(lambda _, __, out: seen.append(out[2].sort().values))
    theirs(torch.tensor([[*PROMPT, *answer.ids[:-1]]]))
    assert torch.tensor(experts_of(answer)).sort().values.equal(torch.stack(seen, dim=1))


def test_they_are_the_same_from_the_cache_and_go_only_to_who_asks(workshop, tmp_path):
    model, rng = write_family(tmp_path, "qwen3_moe"), random.Random(0)
    plain = [replace(it, prompt_logprobs=1) for it in random_requests(rng, 8)]
    asking = [replace(it, return_routed_experts=True) for it in plain]
    alone = workshop.engine(model=model, no_prefix_cache=True)
    expected = [experts_of(run_one(alone, it)) for it in asking]
    engine = workshop.engine(model=model, draft=model, speculate=3, kv_cache_tokens=400)
    answers = run(engine, plain + asking * 2 + plain, [at // 6 * 7 for at in range(32)])
    assert [experts_of(it) for it in answers[8:24]] == expected * 2
    assert any(it.sequence.cached_tokens for it in answers[16:24])
    assert not any(any(experts_of(it)) for it in answers[:8] + answers[24:])


def test_a_dense_model_refuses_to_return_them(workshop):
    with pytest.raises(InvalidRequestError, match="has no experts"):
        workshop.engine().accept(replace(REQUEST, return_routed_experts=True))
