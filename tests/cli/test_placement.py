import sys

import pytest

from lockstep.cli import placement
from lockstep.settings import Settings


def placed(replicas, device="auto"):
    generators = [Settings(replicas=replicas, device=device, port=it) for it in range(replicas)]
    result = placement.place_on_gpus(generators)
    assert [it.port for it in result] == list(range(replicas))
    return [(it.device, it.replicas) for it in result]


@pytest.mark.parametrize(
    ("gpus", "replicas", "device", "expected"),
    [
        ("0 1 2 3", 2, "auto", [("cuda:0", 1), ("cuda:1", 1)]),
        ("1 3", 2, "cuda", [("cuda:1", 1), ("cuda:3", 1)]),
        ("0 1", 3, "auto", [("cuda:0", 2), ("cuda:1", 1), ("cuda:0", 2)]),
        ("0", 2, "auto", [("cuda:0", 2)] * 2),
        ("0 1", 2, "cuda:1", [("cuda:1", 2)] * 2),
        ("0 1", 2, "cpu", [("cpu", 2)] * 2),
        ("", 2, "auto", [("auto", 2)] * 2),
    ],
)
def test_each_replica_gets_a_gpu_and_knows_how_many_share_it(
    monkeypatch, caplog, gpus, replicas, device, expected
):
    monkeypatch.setattr(placement, "_LIST_GPUS", ("printf", r"A greeting\n%s\n", gpus))
    assert placed(replicas, device) == expected
    assert "could not be listed" not in caplog.text


def test_a_listing_that_fails_is_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(placement, "_LIST_GPUS", (sys.executable, "-c", "raise SystemExit(3)"))
    assert placed(2) == [("auto", 2)] * 2
    assert "could not be listed" in caplog.text


def test_the_real_listing_keeps_to_cuda_visible_devices(monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert placed(2) == [("auto", 2)] * 2
    assert "could not be listed" not in caplog.text
