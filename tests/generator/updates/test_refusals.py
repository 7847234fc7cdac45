"""A bad update gets an error that names its cause, and the old weights serve on."""

import json
import math
import os

import pytest
import torch
from safetensors.torch import save_file

from lockstep.errors import (
    AuthenticationError,
    DeadlineError,
    InvalidRequestError,
    PermissionDeniedError,
    UnavailableError,
)
from lockstep.v1 import weights_pb2 as pb
from lockstep_generator.models.formats import copies
from lockstep_generator.models.formats.checked import is_finite
from tests.generator.updates.caller import chunks_of, refusal, tensors_of
from tests.support.gguf_files import edited
from tests.support.models import edit_weights, write_model
from tests.support.schemes import SIZES, write_quantized_model
from tests.support.tokenizers import write_byte_level_tokenizer

pytestmark = pytest.mark.anyio

LAST = "model.layers.1.mlp.down_proj.weight"
NORM = "model.norm.weight"
FILE = "model.safetensors"


def with_value(name, value, dtype=torch.bfloat16):
    def edit(weights):
        weights[name] = weights[name].to(dtype)
        weights[name].view(-1)[-1] = value

    return edit


BAD_TENSORS = [
    (lambda it: it.pop(LAST), f"lack {LAST}"),
    (lambda it: it.pop("lm_head.weight"), "lack lm_head.weight"),
    (lambda it: it.update({"v_head.weight": torch.ones(2)}), "v_head.weight is no weight"),
    (lambda it: it.update({LAST: it[LAST].T.contiguous()}), f"{LAST} is torch.bfloat16 [150, 78]"),
    (lambda it: it.update({LAST: it[LAST].to(torch.int8)}), f"{LAST} is torch.int8"),
    (with_value(LAST, math.nan), f"{LAST} has a value that is not finite"),
    (with_value(NORM, -math.inf), f"{NORM} has a value that is not finite"),
    (with_value(LAST, 3.4e38, torch.float32), f"{LAST} has a value that is not finite as bfloat16"),
]


def edit_config(**options):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | options))

    return edit


def repeat_in_a_shard(folder):
    (folder / FILE).rename(folder / "a.safetensors")
    save_file({NORM: torch.ones(78)}, folder / "b.safetensors")
    index = {"weight_map": {LAST: "a.safetensors", NORM: "b.safetensors"}}
    (folder / f"{FILE}.index.json").write_text(json.dumps(index))


def lose_a_shard(folder):
    repeat_in_a_shard(folder)
    (folder / "b.safetensors").unlink()


BAD_FOLDERS = [
    (lambda it: it.rename(it.with_suffix(".gone")), "There is no folder"),
    (lambda it: (it / FILE).unlink(), f"has no {FILE}"),
    (lambda it: (it / FILE).rename(it / "pytorch_model.bin"), "pickle pytorch_model.bin"),
    (lambda it: torch.save({NORM: torch.ones(78)}, it / FILE), f"{FILE} cannot be read"),
    (lambda it: os.truncate(it / FILE, 50_000), f"{FILE} cannot be read"),
    (lambda it: os.truncate(it / FILE, 0), f"{FILE} cannot be read"),
    (lambda it: os.truncate(it / "config.json", 9), "config.json cannot be read"),
    (lambda it: (it / "config.json").rename(it / "adapter_config.json"), "is a LoRA adapter"),
    (repeat_in_a_shard, f"{NORM} comes twice"),
    (lose_a_shard, "missing the shard b.safetensors"),
    (edit_config(rms_norm_eps=0.1), "config.json describes another model: its norm.epsilon"),
    (edit_config(num_hidden_layers=1), "its number of layers is 1"),
    (edit_config(rope_theta=5.0), "rotary_frequencies"),
    (edit_config(eos_token_id=7), "are [7], and the served model's are [2]"),
    (write_byte_level_tokenizer, "tokenizer.json has another vocabulary"),
]


async def check_refused(caller, update, words):
    before = await caller.answer(cache_salt="before"), (await caller.info()).weights
    error = await refusal(update)
    assert type(error) is InvalidRequestError
    assert words in error.message
    assert (await caller.answer(cache_salt=words), (await caller.info()).weights) == before


async def test_bad_tensors_from_a_folder_or_a_stream(serve, tmp_path):
    async with serve() as caller:
        for index, (edit, words) in enumerate(BAD_TENSORS):
            folder = edit_weights(write_model(tmp_path / str(index), seed=5), edit)
            for weights in (folder, tensors_of(folder)):
                await check_refused(caller, caller.update(weights), words)


async def test_bad_folders(serve, tmp_path):
    async with serve() as caller:
        for index, (edit, words) in enumerate(BAD_FOLDERS):
            edit(folder := write_model(tmp_path / str(index), seed=5))
            await check_refused(caller, caller.update(folder), words)
        for name in ("a\0b", "x" * 9000, "~nobody-at-all/x"):
            await check_refused(caller, caller.update(name), "There is no folder")


async def test_bad_streams(serve, trained):
    whole, chunk = list(chunks_of(tensors_of(trained))), pb.TensorChunk
    streams = [
        ([], "lack"),
        (whole + whole[:2], "comes twice"),
        (whole[1:], "must have its name"),
        (whole[:-1], "bytes, where its shape and dtype call for"),
        (whole[:1] + whole[2:], f"The tensor {whole[0].name} has"),
        ([*whole, chunk(data=b"x")], "bytes, where its shape and dtype call for"),
        ([chunk(name=NORM, dtype="float"), *whole], "the dtype 'float'"),
        ([chunk(name=LAST, dtype="F32", shape=[2**40, 2**40])], "too little free memory"),
        ([chunk(name=LAST, dtype="F32", shape=[0, 2**63])], "too little free memory"),
        ([*whole, chunk(name="empty", dtype="F32", shape=[0])], "empty is no weight"),
    ]
    async with serve() as caller:
        for chunks, words in streams:
            await check_refused(caller, caller.change({"weights": {}}, chunks), words)
        await check_refused(caller, caller.change({}), "names no kind")

        async def commit_too_soon():
            update = await caller.turn()
            await update.send(change={"weights": {}})
            await update.commit()

        await check_refused(caller, commit_too_soon(), "needs tensor or end, and got commit")


async def test_a_file_that_is_saved_over_while_it_is_read(serve, tmp_path, monkeypatch):
    folder, read = write_model(tmp_path, seed=5), copies.IncomingTensor.read

    def truncate_and_read(*args):
        os.truncate(folder / FILE, 50_000)
        read(*args)

    monkeypatch.setattr(copies.IncomingTensor, "read", truncate_and_read)
    async with serve() as caller:
        await check_refused(caller, caller.update(folder), f"{FILE} changed while it was being")


async def test_a_head_that_differs_from_its_tied_embedding(serve, tmp_path):
    start = write_model(tmp_path, tie_word_embeddings=True)
    untied = tensors_of(start) | {"lm_head.weight": torch.ones(211, 78)}
    async with serve(start) as caller:
        await check_refused(caller, caller.update(untied), "lm_head.weight")


@pytest.mark.parametrize(
    "flags", [{"quantize": "int8"}, {"quantize": "int4"}, {"dtype": "float16"}]
)
async def test_values_that_are_not_finite_as_served(serve, trained, flags):
    async with serve(**flags) as caller:
        for value in (math.nan, math.inf, 1e9):
            with_value(LAST, value)(weights := tensors_of(trained))
            await check_refused(caller, caller.update(weights), f"{LAST} has a value that is not")


async def test_other_formats_are_refused_by_name(serve, tmp_path):
    awq, plain = write_quantized_model(tmp_path / "awq"), write_model(tmp_path / "plain", **SIZES)
    async with serve(awq) as caller:
        await check_refused(caller, caller.update(plain), "config.json is none")
        await check_refused(caller, caller.update(tensors_of(plain)), "is stored quantized")
    async with serve(plain) as caller:
        await check_refused(caller, caller.update(awq), "the served model's files is none")
    async with serve(edited(tmp_path)) as caller:
        await check_refused(caller, caller.update(plain), "GGUF")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_is_finite_agrees_with_torch_on_every_kind_of_value(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    for table in (values, values.float()):
        assert is_finite(table[table.isfinite()])
        assert not any(map(is_finite, table[~table.isfinite()].split(1)))


async def test_a_sender_that_dies_or_stalls_changes_nothing(serve, fresh, trained):
    async with serve() as caller:
        first = await caller.answer()
        dying = await caller.turn()
        await dying.send(change={"weights": {}})
        await dying.send(tensor=next(chunks_of(tensors_of(trained))))
        dying.call.cancel()
        checked = await caller.turn()
        await checked.check_folder(trained)
        checked.call.cancel()
        (await caller.turn()).call.cancel()
        assert await caller.answer() == first
        await caller.update(trained)
        assert await caller.answer() == await fresh(trained)
    async with serve(max_unread_seconds=1) as caller:
        error = await refusal((await caller.turn()).call.read())
        assert (type(error), "--max-unread-seconds" in error.message) == (DeadlineError, True)
        assert (await caller.turn()).state.instance_id


async def test_a_failed_write_serves_nothing_until_the_next_update(serve, target, trained):
    async with serve() as caller:
        first, decoder = await caller.answer(), caller.models.target
        start = (await caller.info()).weights.weights

        def write_and_fail(checkpoint):
            del decoder.reload
            decoder.reload(checkpoint)
            raise torch.OutOfMemoryError

        decoder.reload = write_and_fail
        assert type(await refusal(caller.update(trained))) is UnavailableError
        assert type(await refusal(caller.answer())) is UnavailableError
        assert (await caller.info()).weights.target.weights == start
        await caller.update(target)
        assert await caller.answer() == first


async def test_every_call_needs_the_flag_and_the_key(serve):
    def calls(caller):
        reset = caller.weights.ResetPrefixCache(pb.ResetPrefixCacheRequest())
        return caller.turn(), caller.pause("abort"), caller.resume(), caller.is_paused(), reset

    async with serve(allow_updates=False) as caller:
        for call in calls(caller):
            error = await refusal(call)
            assert (type(error), "--allow-updates" in error.message) == (
                PermissionDeniedError,
                True,
            )
        state = (await caller.info()).weights
        assert (state.allows_updates, state.paused) == (False, False)
    async with serve(api_key="key") as caller:
        for call in calls(caller):
            assert type(await refusal(call)) is AuthenticationError
