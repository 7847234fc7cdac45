"""A generator that misses an update gets it later or is kept out. It never gives old answers."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from benchmarks.update_soak import UpdateSoak
from lockstep.errors import MismatchError, UnavailableError
from tests.support.adapters import random_adapter
from tests.support.replicas import PROMPT, answer, stalled, status_of, wait_until_kept_out
from tests.support.scripted_gateway import gateway_over
from tests.support.waiting import wait_until


def test_the_only_replica_gets_back_what_another_client_gave_it(
    replicas, only, checkpoints, adapters, expected
):
    watcher = replicas.client()
    only.restart(lora=(("dropped", str(adapters[1])),))
    with replicas.client() as trainer:
        trainer.load_adapter("kept", adapters[0])
        trainer.update_weights(checkpoints[1])
        trainer.unload_adapter("dropped")
    with_adapter = answer(watcher, adapter="kept")
    only.restart(lora=(("dropped", str(adapters[1])),))
    assert answer(watcher) == expected[1]
    assert answer(watcher, adapter="kept") == with_adapter
    assert list(watcher.info().adapters) == ["kept"]


def test_a_new_client_finds_and_repairs_a_replica_that_is_behind(
    replicas, pair, checkpoints, expected
):
    pair[0].stop()
    with replicas.client() as trainer:
        assert trainer.update_weights(checkpoints[1]) == expected[1].fingerprint
    pair[0].start()
    late = replicas.client()
    assert answer(late) == expected[1]
    wait_until(lambda: status_of(late, pair[0]).serving)
    assert answer(replicas.client(pair[0])) == expected[1]


@pytest.mark.parametrize("loss", ["overwritten", "deleted", "tensors"])
def test_a_replica_that_cannot_be_repaired_is_kept_out_until_the_next_update(
    replicas, only, checkpoints, expected, tmp_path, loss
):
    folder, trainer = shutil.copytree(checkpoints[1], tmp_path / "latest"), replicas.client()
    trainer.update_weights(load_file(folder / "model.safetensors") if loss == "tensors" else folder)
    shutil.rmtree(folder)
    if loss == "overwritten":
        shutil.copytree(checkpoints[2], folder)
    reason = {"overwritten": "latest no longer holds", "deleted": "latest", "tensors": "as tensors"}

    only.restart()
    with pytest.raises(UnavailableError, match=reason[loss]):
        answer(trainer)
    trainer.close()
    late = replicas.client()  # The replica itself now knows that it is behind.
    with pytest.raises(UnavailableError, match=reason[loss]):
        answer(late)
    late.update_weights(checkpoints[3])
    assert answer(late) == expected[3]


def test_a_folder_that_comes_back_is_loaded(
    replicas, only, checkpoints, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr("lockstep.client._replicas.generators._RETRY_SECONDS", 0)
    (link := tmp_path / "latest").mkdir()
    shutil.copytree(checkpoints[1], link, dirs_exist_ok=True)
    trainer = replicas.client()
    trainer.update_weights(link)
    link.rename(tmp_path / "away")
    only.restart()
    wait_until_kept_out(trainer, only, "latest")
    (tmp_path / "away").rename(link)
    wait_until(lambda: status_of(trainer, only).serving)
    assert answer(trainer) == expected[1]


def test_streamed_weights_and_adapters_can_be_sent_again_one_by_one(replicas, only, checkpoints):
    trainer, weights = replicas.client(), load_file(checkpoints[1] / "model.safetensors")
    config, tensors = random_adapter(checkpoints[0])
    trainer.update_weights(weights)
    fingerprint = trainer.load_adapter("a", tensors, config=config)
    only.restart()
    with pytest.raises(UnavailableError, match="weights came as tensors"):
        trainer.load_adapter("a", tensors, config=config, in_place=True)
    trainer.update_weights(weights)
    with pytest.raises(UnavailableError, match="adapter 'a' came as tensors"):
        answer(trainer)
    assert trainer.load_adapter("a", tensors, config=config, in_place=True) == fingerprint
    assert answer(trainer, adapter="a").fingerprint == fingerprint


def test_a_replica_that_is_lost_in_an_update_does_not_stop_it(
    replicas, pair, checkpoints, expected
):
    def tensors():
        for at, item in enumerate(load_file(checkpoints[1] / "model.safetensors").items()):
            if at == 3:
                pair[0].restart()
            yield item

    trainer = replicas.client()
    assert trainer.update_weights(tensors()) == expected[1].fingerprint
    assert "as tensors" in status_of(trainer, pair[0]).kept_out
    assert [answer(trainer) for _ in range(4)] == [expected[1]] * 4


def test_a_replica_that_restarts_without_the_flag_is_kept_out(replicas, only, checkpoints):
    trainer = replicas.client()
    trainer.update_weights(checkpoints[1])
    only.restart(allow_updates=False)
    with pytest.raises(UnavailableError, match="without --allow-updates"):
        answer(trainer)


def test_a_pause_outlasts_a_restart(replicas, only, expected):
    trainer = replicas.client()
    trainer.pause("keep")
    only.restart()
    assert trainer.is_paused()
    wait_until(replicas.client().is_paused)
    trainer.resume()
    assert answer(trainer) == expected[0]


def test_a_stream_does_not_wait_for_weights_that_were_replaced(replicas, only, checkpoints):
    client = replicas.client(resume_seconds=10**6)
    with ThreadPoolExecutor(2) as threads:
        with stalled(only) as reached:
            request = threads.submit(client.generate, PROMPT, max_tokens=60, ignore_eos=True)
            reached.wait()
            pausing = threads.submit(client.pause, "keep")
            wait_until(client.is_paused)
        pausing.result()
        client.update_weights(checkpoints[1])
        only.restart()
        assert isinstance(request.exception(), MismatchError)


def test_updates_under_load_with_a_restart(replicas, pair, checkpoints):
    with gateway_over(replicas) as gateway:
        url = str(gateway.http.base_url)
        soak = UpdateSoak(url, replicas.client(), checkpoints, pair[1].restart)
        soak.run(concurrency=3)
    assert soak.verify(replicas.fresh) == []
    assert soak.kills == 1
    assert {parts[0][0] for _, parts in soak.replies} >= {soak.fingerprints[0]}
