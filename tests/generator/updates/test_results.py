"""After an update, the bits and the fingerprint are those of a fresh start."""

import gc
import shutil
import weakref

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from lockstep_generator.models.formats.update_memory import UpdateMemory
from tests.generator.updates.caller import refusal, tensors_of
from tests.support.families import write_family
from tests.support.models import edit_weights, write_model
from tests.support.schemes import write_quantized_model
from tests.support.tokenizers import write_byte_level_tokenizer

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    "flags", [{}, {"dtype": "float32"}, {"dtype": "float16"}, {"quantize": "int4"}], ids=str
)
async def test_an_update_gives_a_fresh_start(serve, fresh, target, trained, flags):
    expected = await fresh(trained, **flags)
    async with serve(**flags) as caller:
        first, start = await caller.answer(), (await caller.info()).weights
        checked = await caller.update(trained)
        assert await caller.answer() == expected != first
        info = await caller.info()
        assert info.fingerprint == checked.fingerprint == expected.fingerprint
        assert (info.weights.weights, checked.source.folder) == (checked.source, str(trained))

        back = await caller.update(list(tensors_of(target).items())[::-1])
        assert await caller.answer() == first
        assert (back.source.digest, back.source.folder) == (start.weights.digest, "")


@pytest.mark.parametrize("family", ["qwen2", "phi3", "gemma3", "gpt2"])
async def test_a_float32_trainer_updates_a_bfloat16_server(serve, fresh, tmp_path, family):
    start = write_family(tmp_path / "start", family, torch.bfloat16)
    model = AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32).requires_grad_(False)
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight += 0.02 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(tmp_path / "saved")
    expected = await fresh(tmp_path / "saved", dtype="bfloat16")
    wrapped = {f"module._orig_mod.{name}": it for name, it in model.state_dict().items()}
    async with serve(start) as caller:
        for weights in (tmp_path / "saved", model.state_dict(), model.named_parameters(), wrapped):
            await caller.update(weights)
            assert await caller.answer() == expected
            assert (await caller.update(start)).fingerprint != expected.fingerprint


@pytest.mark.parametrize("scheme", ["awq", "gptq_int4_act_order", "fp8_block"])
async def test_a_quantized_model_takes_a_folder_of_its_scheme(serve, fresh, tmp_path, scheme):
    def halve_scales(weights):
        for name in weights:
            if "scale" in name:
                weights[name] /= 2

    start = write_quantized_model(tmp_path / "start", scheme)
    new = edit_weights(write_quantized_model(tmp_path / "new", scheme), halve_scales)
    async with serve(start) as caller:
        first = await caller.answer()
        await caller.update(new)
        assert first != await caller.answer() == await fresh(new)


@pytest.mark.parametrize("draft", ["self", "good"])
async def test_the_draft_stays_and_a_self_draft_follows(serve, fresh, drafts, trained, draft):
    async with serve(draft=drafts[draft], speculate=3) as caller:
        await caller.answer()
        await caller.update(trained)
        before = (await caller.info()).totals
        assert await caller.answer() == await fresh(trained)
        after = (await caller.info()).totals
        assert after.guesses > before.guesses
        assert (after.kept_guesses == after.guesses) == (draft == "self")


async def test_a_folder_without_a_tokenizer_keeps_the_served_one(serve, fresh, tmp_path):
    start, bare, whole = (tmp_path / name for name in ("start", "bare", "whole"))
    for folder in (start, whole):
        folder.mkdir()
        size = write_byte_level_tokenizer(folder)
    for folder in (start, bare, whole):
        write_model(folder, size, seed=int(folder != start), eos_token_id=size - 1)
    async with serve(start) as caller:
        assert len((await caller.info()).end_token_ids) == 2
        await caller.update(bare)
        assert await caller.answer() == await fresh(whole)


async def test_old_buffers_in_a_checkpoint_are_ignored(serve, fresh, trained):
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(11)}
    async with serve() as caller:
        await caller.update(tensors_of(trained) | buffer)
        assert await caller.answer() == await fresh(trained)


async def test_what_was_checked_is_what_is_written(serve, fresh, trained, tmp_path):
    folder = write_model(tmp_path / "folder", seed=5)
    async with serve() as caller:
        update = await caller.turn()
        await update.check_folder(folder)
        with (folder / "model.safetensors").open("r+b") as file:
            file.truncate(5000)
        save_file({"other": torch.ones(1)}, folder / "model.safetensors")
        shutil.rmtree(folder)
        await update.commit()
        assert await caller.answer() == await fresh(trained)


async def test_a_link_is_recorded_as_the_folder_that_it_names(serve, trained, tmp_path):
    (tmp_path / "latest").symlink_to(trained)
    async with serve() as caller:
        assert (await caller.update(tmp_path / "latest")).source.folder == str(trained)


async def test_an_update_frees_its_copy_without_a_collection(serve, trained, monkeypatch):
    allocated, allocate = [], UpdateMemory.allocate

    def watched(*args):
        allocated.append(weakref.ref(tensor := allocate(*args)))
        return tensor

    monkeypatch.setattr(UpdateMemory, "allocate", watched)
    async with serve() as caller:
        gc.disable()
        try:
            await caller.update(trained)
            await refusal(caller.update(tensors_of(trained) | {"stray": torch.ones(1)}))
            await caller.turn()
            assert len(allocated) == 2 * len(tensors_of(trained)) + 1
            assert sum(it() is not None for it in allocated) <= 1  # The last, in a traceback.
        finally:
            gc.enable()
