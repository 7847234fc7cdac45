"""One fingerprint means one set of bits, and a fingerprint changes only with a version."""

import pytest

from lockstep_generator.kernels import load_kernels
from tests.recorded import models, recording
from tests.support.families import CONFIGS

RECORDED = recording.read()


@pytest.fixture(scope="module")
def kernels():
    loaded = load_kernels("cpu")
    yield loaded
    loaded.close()


def faults(name, folder, kernels):
    now = recording.record(models.find(name, folder), kernels)
    versions = RECORDED["versions"], recording.versions(kernels)
    return recording.faults(RECORDED["models"][name], now, *versions)


def test_the_record_is_of_these_versions_and_has_every_family(kernels):
    assert RECORDED["versions"] == recording.versions(kernels), "run python -m tests.recorded"
    assert set(RECORDED["models"]) == set(models.NAMES) > set(CONFIGS)


@pytest.mark.parametrize("name", models.NAMES)
def test_answers_and_fingerprints_are_as_recorded(name, tmp_path, kernels):
    assert faults(name, tmp_path, kernels) == []


def test_other_noise_under_the_same_fingerprint_is_noticed(tmp_path, kernels, monkeypatch):
    monkeypatch.setattr("lockstep_generator.data.slots.noise_key", lambda seed, _: seed)
    found = faults("llama", tmp_path, kernels)
    assert "the answer 'sampled 0' changed under one fingerprint" in found
    assert not any("greedy" in fault for fault in found)


def test_a_fingerprint_that_changes_for_no_reason_is_noticed(tmp_path, kernels, monkeypatch):
    digest = "lockstep_generator.models.formats.safetensors.SafetensorsCheckpoint.digest"
    monkeypatch.setattr(digest, "other")
    found = faults("llama", tmp_path, kernels)
    assert "the generator's fingerprint changed, and its versions did not" in found
