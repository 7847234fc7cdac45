"""Adapters that are loaded and unloaded while the generator serves."""

import json

import pytest

from lockstep.errors import InvalidRequestError, NotFoundError
from tests.generator.updates.caller import chunks_of, read_answer, refusal
from tests.support.adapters import random_adapter, write_adapter

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def folders(tmp_path_factory, target):
    return [write_adapter(tmp_path_factory.mktemp("adapter"), target, seed) for seed in range(2)]


def load(caller, name, folder, **options):
    return caller.change({"load_adapter": {"name": name, "folder": folder, **options}})


def stream(caller, name, config_json, tensors):
    change = {"load_adapter": {"name": name, "config_json": config_json}}
    return caller.change(change, chunks_of(tensors))


async def test_an_adapter_is_the_same_however_it_was_loaded(serve, target, folders):
    config, tensors = random_adapter(target, seed=0)
    async with serve(lora=(("start", folders[0]),)) as caller:
        expected = await caller.answer(adapter="start")
        assert expected.tokens != (await caller.answer()).tokens
        from_folder = await load(caller, "folder", folders[0])
        streamed = await stream(caller, "streamed", json.dumps(config), tensors)
        assert await caller.answer(adapter="folder", cache_salt="a") == expected
        assert await caller.answer(adapter="streamed", cache_salt="b") == expected
        assert from_folder.fingerprint == streamed.fingerprint == expected.fingerprint

        await caller.change({"unload_adapter": {"name": "folder"}})
        assert type(await refusal(caller.answer(adapter="folder"))) is NotFoundError
        info = await caller.info()
        assert {it.name: it.fingerprint for it in info.adapters} == dict.fromkeys(
            ["start", "streamed"], expected.fingerprint
        )
        assert dict(info.weights.adapters) == {
            "start": from_folder.source,
            "streamed": streamed.source,
        }


async def test_adapters_stay_through_an_update(serve, fresh, trained, folders):
    expected = await fresh(trained, {"adapter": "a"}, lora=(("a", folders[0]),))
    async with serve() as caller:
        await load(caller, "a", folders[0])
        await caller.update(trained)
        assert await caller.answer(adapter="a") == expected
        assert (await caller.info()).adapters[0].fingerprint == expected.fingerprint


async def test_a_request_keeps_an_adapter_that_is_replaced(serve, folders):
    async with serve(lora=(("a", folders[0]), ("b", folders[1]))) as caller:
        old, new = await caller.answer(adapter="a"), await caller.answer(adapter="b")
        kept = await caller.pause_midway("keep", adapter="a")
        await load(caller, "a", folders[1], in_place=True)
        await caller.resume()
        assert (await read_answer(kept), await caller.answer(adapter="a")) == (old, new)


async def test_refusals(serve, target, folders):
    async with serve(lora=(("a", folders[0]),)) as caller:
        before = await caller.answer(adapter="a"), (await caller.info()).weights
        for change, words in [
            (load(caller, "a", folders[1]), "is loaded already"),
            (load(caller, "", folders[1]), "printable characters"),
            (load(caller, "a\nb", folders[1]), "printable characters"),
            (load(caller, target, folders[1]), "the name of the base model"),
            (load(caller, "a", target, in_place=True), "has no adapter_config.json"),
            (stream(caller, "b", "{", {}), "config_json cannot be read"),
            (stream(caller, "b", "[]", {}), "does not hold a JSON object"),
            (stream(caller, "a", "{}", random_adapter(target)[1]), "is loaded already"),
            (caller.change({"unload_adapter": {"name": "b"}}), "No adapter is named 'b'"),
        ]:
            error = await refusal(change)
            assert (isinstance(error, InvalidRequestError), words in error.message) == (True, True)
        assert (await caller.answer(adapter="a"), (await caller.info()).weights) == before
