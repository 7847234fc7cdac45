"""The promise holds with adapters, and they take the room that was kept for them."""

import random
from dataclasses import replace

import pytest

from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_generator.data.request import Request
from lockstep_generator.kernels.lora import LoraLimits
from lockstep_generator.models.adapters.peft import adapter_from_tensors, read_adapter
from lockstep_generator.models.sizes import adapter_bytes
from lockstep_generator.startup.adapters import plan_adapters
from lockstep_generator.startup.assembly import build_engine
from tests.support.adapters import EVERYTHING, random_adapter, write_adapter
from tests.support.engines import random_requests, run, run_one

REQUEST = Request((5, 90, 17, 3), max_tokens=4, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def lora(target, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return (
        ("linear", write_adapter(root / "linear", target, 1, rank=16)),
        ("everything", write_adapter(root / "everything", target, 2, 21, EVERYTHING)),
        ("two", write_adapter(root / "two", target, 3, 2, ("v_proj", "gate_proj"))),
    )


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_request_has_the_bits_of_a_server_with_its_adapter_alone(
    workshop, drafts, lora, quantize
):
    rng, names = random.Random(0), ["", *dict(lora)]
    requests = [replace(it, adapter=rng.choice(names)) for it in random_requests(rng, 32)]
    alone = {
        name: workshop.engine(lora=tuple(it for it in lora if it[0] == name), quantize=quantize)
        for name in names
    }
    expected = [run_one(alone[it.adapter], it).bits for it in requests]
    assert len({str(run_one(alone[it], replace(REQUEST, adapter=it)).bits) for it in names}) == 4

    for settings in (
        {"lora": lora[::-1], "allow_updates": True, "threads": 3, "speculate": "auto"},
        {"lora": lora, "draft": drafts["good"], "speculate": 3, "max_num_batched_tokens": 23},
        {"lora": lora, "draft": drafts["self"], "speculate": 2, "kv_cache_tokens": 256},
    ):
        arrivals = [rng.randrange(12) for _ in requests]
        answers = run(workshop.engine(quantize=quantize, **settings), requests, arrivals)
        assert [it.bits for it in answers] == expected, settings


def test_an_adapter_that_is_yet_to_be_trained_gives_the_base_models_bits(workshop, target):
    config, tensors = random_adapter(target)
    untrained = {key: it * ("lora_A" in key) for key, it in tensors.items()}
    models = workshop.models(allow_updates=True)
    engine = build_engine(models, Settings(max_num_seqs=2, speculate="off"))
    weights = adapter_from_tensors("new", config, untrained)
    engine.adapters.load(models.target.adapters.add("new", weights))
    assert run_one(engine, replace(REQUEST, adapter="new")).bits == run_one(engine, REQUEST).bits


def test_a_place_that_is_used_again_keeps_nothing_of_the_last_adapter(workshop, lora):
    models = workshop.models(lora=lora[1:2], allow_updates=True)
    engine, store = build_engine(models, Settings(speculate="off")), models.target.adapters
    run_one(engine, replace(REQUEST, adapter="everything"))
    engine.adapters.unload("everything")
    engine.adapters.load(adapter := store.add("two", read_adapter(lora[2][1])))
    assert adapter.index == models.adapters[0].index
    request = replace(REQUEST, adapter="two")
    assert run_one(engine, request).bits == run_one(workshop.engine(lora=lora[2:]), request).bits


def test_there_is_room_for_the_most_adapters_and_one_replacement(workshop, lora):
    models = workshop.models(lora=lora[2:], allow_updates=True, max_loras=1, max_lora_rank=16)
    store, weights = models.target.adapters, read_adapter(lora[0][1])
    with pytest.raises(StartupError, match="--max-loras is 1"):
        store.check("another", weights)
    with pytest.raises(StartupError, match="rank 21, and --max-lora-rank is 16"):
        store.check("two", read_adapter(lora[1][1]))
    store.check("two", weights)
    store.add("two", weights)
    with pytest.raises(StartupError, match="still use an adapter that was replaced"):
        store.check("two", weights)
    models.adapters[0].release()
    store.check("two", weights)


def test_the_flags_decide_the_room(lora):
    def limits(**settings):
        return plan_adapters(Settings(**settings)).limits

    assert limits().places == limits(allow_updates=True, max_loras=0).places == 0
    assert limits(lora=lora, max_loras=9) == LoraLimits(3, 21)  # No other can come.
    assert limits(lora=lora, allow_updates=True) == LoraLimits(7, 64, spare=1)
    assert limits(allow_updates=True, max_loras=2, max_lora_rank=8) == LoraLimits(2, 8, spare=1)
    with pytest.raises(StartupError, match="names 3 adapters, and --max-loras is 2"):
        limits(lora=lora, max_loras=2)
    with pytest.raises(StartupError, match="rank 21, and --max-lora-rank is 16"):
        limits(lora=lora, max_lora_rank=16)


def test_the_room_counts_against_the_memory(workshop, kernels, monkeypatch):
    """The count leaves out only the padding, which is large in a model as small as this."""
    decoder = workshop.models(allow_updates=True).target
    stacks = {it.stack for it in decoder._targets.by_name.values()}
    counted = adapter_bytes(kernels, decoder.config, decoder.dtype, decoder.adapters.limits)
    assert counted <= sum(it.a.nbytes + it.b.nbytes for it in stacks) < 1.5 * counted

    monkeypatch.setattr(kernels, "free_memory", lambda: 2**30)
    with pytest.raises(StartupError, match="Too little memory"):
        workshop.models(allow_updates=True, max_loras=256, max_lora_rank=512)
