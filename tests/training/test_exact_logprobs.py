import copy
import subprocess
import sys

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from lockstep import LLM
from lockstep.errors import InvalidRequestError, MismatchError, PermissionDeniedError
from lockstep.training import _traces, exact_logprobs, sync_weights
from lockstep.training._forward import replacing_layer_outputs, with_values
from lockstep.training._models import decoder_layers
from tests.support.families import CONFIGS, write_family
from tests.support.tokenizers import write_byte_level_tokenizer

IDS = [3 + 37 * index % 200 for index in range(130)]  # More than one chunk.
SHORT = IDS[:20]


def load(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager")


def with_lora(model, **options):
    torch.manual_seed(0)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return get_peft_model(model, LoraConfig(**options))


def scored(llm, ids, **options):
    reply = llm.generate(ids, max_tokens=0, prompt_logprobs=0, **options)
    return [token.logprob for token in reply.choices[0].prompt_tokens[1:]]


def plain_logprobs(model, ids, temperature=1.0):
    logits = model(torch.tensor([ids[:-1]])).logits[0].float()
    return (logits / temperature).log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def gradient(model, logprobs):
    trained = [it for it in model.parameters() if it.requires_grad]
    parts = torch.autograd.grad(logprobs.sum(), trained, allow_unused=True)
    return torch.cat([it.flatten().double() for it in parts if it is not None])


def assert_plain_gradient(model, exact, ids, temperature=1.0):
    ours, plain = gradient(model, exact), gradient(model, plain_logprobs(model, ids, temperature))
    assert torch.cosine_similarity(ours, plain, 0) > 0.999
    assert ours.norm().item() == pytest.approx(plain.norm().item(), rel=0.02)


@pytest.mark.parametrize("family", CONFIGS)
def test_each_family_has_the_servers_bits_and_the_trainers_gradient(tmp_path, family):
    write_byte_level_tokenizer(tmp_path)
    model = load(write_family(tmp_path, family))
    with LLM(str(tmp_path), speculate="off", threads=1) as llm:
        fresh = llm.info().system_fingerprint
        expected = scored(llm, IDS)
        exact = exact_logprobs(llm, model, IDS)
        assert llm.info().system_fingerprint == fresh
    assert exact.dtype == torch.float32
    assert exact.tolist() == expected
    assert_plain_gradient(model, exact, IDS)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_gradient_reaches_only_the_experts_that_the_server_chose(tmp_path, checkpointed):
    """The trainer's router is made to prefer others, as it may near a tie."""
    write_byte_level_tokenizer(tmp_path)
    model = load(write_family(tmp_path, "qwen3_moe")).train()
    if checkpointed:
        model.gradient_checkpointing_enable()
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, __, out: (*out[:2], (out[2] + 1) % 7))
    with LLM(str(tmp_path), speculate="off", threads=1) as llm:
        (choice,) = llm.generate(IDS[:2], max_tokens=0, return_routed_experts=True).choices
        exact_logprobs(llm, model, IDS[:2]).sum().backward()
    for layer, chosen in zip(model.model.layers, choice.routed_experts[0], strict=True):
        touched = layer.mlp.experts.down_proj.grad.flatten(1).any(1).nonzero()[:, 0]
        assert touched.tolist() == sorted(chosen)
        assert layer.mlp.gate.weight.grad.any()


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("temperature", [0.0, 0.7, 1.0])
def test_a_rollout_has_the_trainers_logprobs(llm, folder, lora, temperature):
    model = with_lora(load(folder)) if lora else load(folder)
    options = {"seed": 1, "max_tokens": 30, "ignore_eos": True, "logprobs_mode": "processed"}
    adapter = sync_weights(llm, model).adapter
    reply = llm.generate(SHORT, temperature=temperature, adapter=adapter, **options)
    tokens = reply.choices[0].tokens
    ids = SHORT + [token.id for token in tokens]

    exact = exact_logprobs(llm, model, torch.tensor(ids), temperature)
    assert exact[-30:].tolist() == [token.logprob for token in tokens]
    assert_plain_gradient(model, exact, ids, temperature or 1.0)
    with torch.no_grad():
        assert torch.equal(exact_logprobs(llm, model, ids, temperature), exact)


def test_a_batch_is_each_sequence_alone(llm, folder):
    model, batch = load(folder), [IDS[:2], torch.tensor(IDS[5:40]), SHORT]
    together = exact_logprobs(llm, model, batch)
    alone = [exact_logprobs(llm, model, ids) for ids in batch]
    assert [it.tolist() for it in together] == [it.tolist() for it in alone]
    torch.testing.assert_close(
        gradient(model, torch.cat(together)), gradient(model, torch.cat(alone)), atol=1e-4, rtol=0
    )


def test_each_layer_hands_on_the_servers_very_bits(llm, folder):
    model, seen = load(folder), []
    for module in [*decoder_layers(model)[1:], model.model.norm]:
        module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    outputs = _traces.fetch_trace(llm, model, [IDS], 1.0, False).layer_outputs[:, :, :-1]
    exact_logprobs(llm, model, IDS)
    assert torch.equal(torch.stack(seen), outputs)

    seen.clear()
    plain_logprobs(model, IDS)
    assert not torch.equal(torch.stack(seen), outputs)
    torch.testing.assert_close(torch.stack(seen), outputs, atol=0.05, rtol=0)


def test_replacing_values_does_not_round():
    own, values = torch.tensor([1e8, 0.1], requires_grad=True), torch.tensor([1e-3, 0.3])
    replaced = with_values(own, values)
    assert torch.equal(replaced, values)
    assert torch.autograd.grad(replaced @ torch.tensor([2.0, 3.0]), own)[0].tolist() == [2, 3]


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_dropout_and_checkpointing_leave_the_gradient_alone(llm, folder, checkpointing):
    model = with_lora(load(folder), lora_dropout=0.5).eval()
    expected = gradient(model, exact_logprobs(llm, model, SHORT))

    model.train()
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    passes = []
    decoder_layers(model)[0].mlp.register_forward_pre_hook(lambda *_: passes.append(1))
    assert torch.equal(gradient(model, exact_logprobs(llm, model, SHORT)), expected)
    assert len(passes) == (2 if checkpointing else 1)
    assert all(module.training for module in model.modules())


def test_a_failed_pass_leaves_the_model_as_it_was(folder):
    model = load(folder)
    expected = plain_logprobs(model, SHORT)
    with pytest.raises(IndexError), replacing_layer_outputs(model, torch.zeros(2, 1, 1, 84), None):
        model(torch.tensor([[10**6]]))
    assert torch.equal(plain_logprobs(model, SHORT), expected)


def test_a_bfloat16_model_gets_float32_logprobs(llm, folder):
    model, wide = load(folder, torch.bfloat16), load(folder)
    exact = exact_logprobs(llm, model, SHORT)
    assert exact.tolist() == scored(llm, SHORT)
    plain = gradient(wide, plain_logprobs(wide, SHORT))
    assert torch.cosine_similarity(gradient(model, exact), plain, 0) > 0.99


def test_the_server_follows_every_change_and_gets_no_needless_update(llm, folder, monkeypatch):
    model, updates, update = load(folder), [], llm.update_weights
    monkeypatch.setattr(llm, "update_weights", lambda it: updates.append(1) or update(it))
    first = exact_logprobs(llm, model, SHORT).tolist()
    exact_logprobs(llm, model, SHORT)
    assert len(updates) == 1

    model.model.layers[1].mlp.up_proj.weight.data.neg_()  # No version counter sees this.
    changed = exact_logprobs(llm, model, SHORT)
    assert changed.tolist() != first
    torch.testing.assert_close(changed, plain_logprobs(model, SHORT), atol=0.03, rtol=0)

    update(folder)  # Somebody else's.
    assert scored(llm, SHORT) == first
    assert torch.equal(exact_logprobs(llm, model, SHORT), changed)


def test_an_update_by_somebody_else_meanwhile_is_an_error(llm, folder, monkeypatch):
    model = load(folder)
    model.model.norm.weight.data += 1

    def overtaken(*args):
        served = sync_weights(*args)
        llm.update_weights(folder)
        return served

    monkeypatch.setattr(_traces, "sync_weights", overtaken)
    with pytest.raises(MismatchError):
        exact_logprobs(llm, model, SHORT)


def test_the_adapter_that_is_active_is_the_one_that_is_scored(llm, folder, tmp_path):
    base = exact_logprobs(llm, load(folder), SHORT).tolist()
    model = with_lora(load(folder), use_rslora=True, rank_pattern={"v_proj": 2})
    model.add_adapter("ref", copy.deepcopy(model.peft_config["default"]))
    answers = {}
    for name in ("default", "ref"):
        model.set_adapter(name)
        answers[name] = exact_logprobs(llm, model, SHORT)
        torch.testing.assert_close(answers[name], plain_logprobs(model, SHORT), atol=0.03, rtol=0)
    with model.disable_adapter():
        assert exact_logprobs(llm, model, SHORT).tolist() == base

    model.save_pretrained(tmp_path)
    model.set_adapter("default")
    assert llm.load_adapter("saved", tmp_path) == sync_weights(llm, model).info.system_fingerprint
    assert scored(llm, SHORT, adapter="saved") == answers["default"].tolist()
    llm.unload_adapter("saved")
    llm.unload_adapter("peft-default")
    assert torch.equal(exact_logprobs(llm, model, SHORT), answers["default"])


def merged(model):
    model = with_lora(model)
    model.merge_adapter()
    return model


def rescaled(model):
    model = with_lora(model)
    decoder_layers(model)[0].mlp.up_proj.set_scale("default", 0.5)
    return model


def two_active(model):
    model = with_lora(model)
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "other"])
    return model


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (merged, "merged"),
        (rescaled, "scaling of model.layers.0.mlp.up_proj"),
        (two_active, "one adapter"),
        (lambda it: with_lora(it, use_dora=True), "(?i)dora"),
        (lambda it: with_lora(it, modules_to_save=["norm"]), "modules_to_save"),
        (lambda it: get_peft_model(it, IA3Config()), "IA3Config, not LoRA"),
        (lambda it: it.double(), "float64"),
        (lambda it: it.to("meta"), "meta device"),
        (lambda it: it.model, "causal language model"),
        (lambda it: "a name", "causal language model"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(llm, folder, change, words):
    with pytest.raises(InvalidRequestError, match=words):
        exact_logprobs(llm, change(load(folder)), SHORT)


def test_a_model_with_fewer_layers_is_refused(llm, folder):
    model = load(folder)
    del model.model.layers[1]
    with pytest.raises(InvalidRequestError, match=r"model\.layers\.1"), torch.no_grad():
        exact_logprobs(llm, model, SHORT)


@pytest.mark.parametrize(
    ("ids", "temperature", "param", "words"),
    [
        ([], 1, "ids", "at least 2"),
        ([SHORT, [5]], 1, "ids[1]", "at least 2"),
        ("text", 1, "ids", "token ids"),
        ([5, -100], 1, "ids", "-100"),
        (torch.tensor([5.0, 6.0]), 1, "ids", "not a token id"),
        (torch.tensor([SHORT]), 1, "ids", "no padding"),
        ([5, 10**6], 1, "ids", "outside the vocabulary"),
        ([5] * 257, 1, "ids", "maximum context length is 256"),
        (SHORT, -1, "temperature", "^temperature must be from 0"),
        (SHORT, float("nan"), "temperature", "finite"),
    ],
)
def test_bad_arguments_are_named(llm, folder, ids, temperature, param, words):
    with pytest.raises(InvalidRequestError, match=words) as raised:
        exact_logprobs(llm, load(folder), ids, temperature)
    assert raised.value.param == param


def test_it_needs_updates_to_be_allowed(folder):
    with (
        LLM(folder, allow_updates=False, threads=1) as llm,
        pytest.raises(PermissionDeniedError, match="--allow-updates"),
    ):
        exact_logprobs(llm, load(folder), SHORT)


def test_lockstep_itself_imports_no_torch():
    code = "import sys, lockstep; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
