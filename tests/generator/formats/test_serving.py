"""A quantized model of each kind keeps the promise, and answers as transformers does."""

import json
import random
from pathlib import Path
from unittest import mock

import pytest
import torch

from lockstep_generator.data.request import Request
from lockstep_generator.kernels.sources import dequantized
from lockstep_generator.models.formats import stored
from lockstep_generator.models.formats.quantizing import QuantizingCheckpoint
from lockstep_generator.models.formats.safetensors import SafetensorsCheckpoint
from tests.support.engines import random_ids, random_requests, run, run_one
from tests.support.families import write_family
from tests.support.models import edit_weights, write_model
from tests.support.reference import largest_error
from tests.support.schemes import SCHEMES, SIZES, notes, write_quantized_model

PROMPT = random_ids(random.Random(0), 40)
# For the worst of 260 logprobs. Integer kernels round activations to int8, and the same rounding
# moves transformers' own logprobs by up to 0.3 in these small, sharp models.
TOLERANCE = 0.4


@pytest.fixture(scope="module", autouse=True)
def _not_on_the_interpreter(kernels):
    if "interpreter" in kernels.name:
        pytest.skip("too slow on the interpreter, where the kernels' own suite covers each form")


def check_promise(workshop, seed, draft, **settings):
    """Alone against chunked, batched, cached, preempted and drafted."""
    rng = random.Random(seed)
    requests = random_requests(rng, 10)
    plain = workshop.engine(threads=1, no_prefix_cache=True, **settings)
    expected = [run_one(plain, request).bits for request in requests]
    sizes = {"max_num_batched_tokens": rng.choice([17, 64]), "kv_cache_tokens": 160}
    engine = workshop.engine(draft=draft, speculate=rng.randint(2, 5), **sizes, **settings)
    answers = run(engine, requests, [rng.randrange(10) for _ in requests])
    assert [answer.bits for answer in answers] == expected
    assert sum(answer.sequence.kept_guesses for answer in answers) > 0


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_keeps_the_promise(workshop, tmp_path, scheme):
    """Its draft is the same model in the next scheme."""
    draft = write_quantized_model(tmp_path / "draft", SCHEMES[SCHEMES.index(scheme) - 1])
    check_promise(workshop, scheme, draft, model=write_quantized_model(tmp_path / "model", scheme))


@pytest.mark.parametrize("flag", ["int8", "int4"])
def test_quantize_keeps_the_promise(workshop, drafts, flag):
    check_promise(workshop, flag, drafts["good"], quantize=flag)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_is_close_to_transformers_on_the_same_values(workshop, tmp_path, scheme):
    model = write_quantized_model(tmp_path / "model", scheme)
    checkpoint = SafetensorsCheckpoint("model", Path(model))
    values = {
        f"{name}.weight": dequantized(checkpoint.matrix(f"{name}.weight", *shape))
        for name, shape in notes(scheme)["shapes"].items()
    }
    same = edit_weights(write_model(tmp_path / "same", **SIZES), lambda it: it.update(values))
    assert largest_error(workshop.engine(model=model), same, PROMPT, 5) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "flag"),
    [("llama", "int8"), ("qwen2", "int4"), ("phi3", "int4"), ("gemma3", "int4"), ("gpt2", "int4")],
)
def test_quantize_is_close_to_transformers_on_the_same_values(workshop, tmp_path, family, flag):
    model, values = write_family(tmp_path, family, torch.bfloat16), {}
    matrix = QuantizingCheckpoint.matrix

    def keep(self, key, outputs, inputs, transposed=False):
        weight = dequantized(source := matrix(self, key, outputs, inputs, transposed))
        values[key] = weight.T.contiguous() if transposed else weight
        return source

    with mock.patch.object(QuantizingCheckpoint, "matrix", keep):
        engine = workshop.engine(model=model, quantize=flag)
    same = edit_weights(model, lambda it: it.update(values))
    assert largest_error(engine, same, PROMPT, 5) < TOLERANCE


def test_a_quantized_head_is_used_though_the_config_ties_it(workshop, tmp_path):
    def quantize_head(weights):
        weights["lm_head.weight"] = weights["lm_head.weight"].to(torch.float8_e4m3fn)
        weights["lm_head.weight_scale"] = torch.ones(1)

    def answer(tied):
        model = write_quantized_model(tmp_path / str(tied), "ct_fp8_tensor")
        config = json.loads((path := Path(model, "config.json")).read_text())
        path.write_text(json.dumps(config | {"tie_word_embeddings": tied}))
        engine = workshop.engine(model=edit_weights(model, quantize_head))
        return run_one(engine, Request(PROMPT, max_tokens=0, prompt_logprobs=0)).bits

    assert answer(tied=True) == answer(tied=False)


def test_the_fingerprint_follows_values_scales_and_numerics(workshop, tmp_path, monkeypatch):
    def fingerprint(name, edit=len, changes=None):
        model = write_quantized_model(tmp_path / name, "gptq_v2_int8_act_order", changes)
        return workshop.models(model=edit_weights(model, edit)).fingerprint

    def flipped(part):
        key = f"model.layers.0.mlp.down_proj.{part}"
        return fingerprint(part, lambda weights: weights.update({key: weights[key].flip(0)}))

    plain, first = workshop.models().fingerprint, fingerprint("first")
    assert fingerprint("same", changes={"damp_percent": 0.5}) == first
    seen = [plain, first, *map(flipped, ["qweight", "qzeros", "scales", "g_idx"])]
    seen += [workshop.models(quantize=flag).fingerprint for flag in ("int8", "int4")]
    assert workshop.models(quantize="int4", threads=1).fingerprint == seen[-1]
    monkeypatch.setattr(stored, "QUANTIZED_NUMERICS_VERSION", 0)
    seen.append(fingerprint("older"))
    assert len(set(seen)) == len(seen)
    assert workshop.models().fingerprint == plain
