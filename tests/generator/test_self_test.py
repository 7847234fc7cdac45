"""At start-up, a faulty kernel is refused by name."""

from pathlib import Path

import pytest
import torch

from lockstep._service.startup import StartupError
from lockstep_generator.models.config import read_config
from lockstep_generator.startup.self_test import self_test
from tests.support.families import write_config


@pytest.fixture
def check(kernels, target):
    return lambda: self_test(kernels, read_config("target", Path(target)), torch.bfloat16)


def spoil(monkeypatch, kernels, name, out_at, change):
    """Make a kernel's calls `change` their result."""
    sound = getattr(kernels, name)

    def faulty(*arguments, **options):
        sound(*arguments, **options)
        change(arguments[out_at])

    monkeypatch.setattr(kernels, name, faulty)


def test_sound_kernels_pass(check):
    assert check() is None


def test_a_result_that_follows_the_batch_is_refused(check, kernels, monkeypatch):
    spoil(monkeypatch, kernels, "linear", 2, lambda out: out.mul_(1.01 if len(out) == 1 else 1))
    with pytest.raises(StartupError, match=r"The linear kernel .* between batches of 1 and"):
        check()


@pytest.mark.parametrize(("kernel", "out_at"), [("rms_norm", 3), ("pick", 2)])
def test_a_wrong_result_is_refused(check, kernels, monkeypatch, kernel, out_at):
    spoil(monkeypatch, kernels, kernel, out_at, lambda out: out.mul_(1.2))
    with pytest.raises(StartupError, match=rf"The {kernel} kernel .* disagrees with torch\.$"):
        check()


@pytest.mark.parametrize(
    ("family", "kernel", "keeps"),
    [("gpt2", "embed", 5), ("gemma3_text", "embed", 4), ("gemma3_text", "rms_norm", 4)],
)
def test_a_kernel_that_drops_an_option_is_refused(
    kernels, monkeypatch, tmp_path, family, kernel, keeps
):
    sound = getattr(kernels, kernel)
    monkeypatch.setattr(kernels, kernel, lambda *arguments, **_: sound(*arguments[:keeps]))
    config = read_config(family, write_config(tmp_path, family))
    with pytest.raises(StartupError, match=rf"The {kernel} kernel .* disagrees with torch\.$"):
        self_test(kernels, config, torch.float16)


def test_a_wrong_layer_norm_is_refused(kernels, monkeypatch, tmp_path):
    spoil(monkeypatch, kernels, "layer_norm", 4, lambda out: out.mul_(1.2))
    with pytest.raises(StartupError, match=r"The layer_norm kernel .* disagrees with torch\.$"):
        self_test(kernels, read_config("gpt2", write_config(tmp_path, "gpt2")), torch.float16)


def test_a_graph_that_does_nothing_is_refused(check, kernels, monkeypatch):
    monkeypatch.setattr(kernels, "capture", lambda _run: lambda: None)
    with pytest.raises(StartupError, match=r"The embed kernel .* under a graph\.$"):
        check()


def test_a_kernel_that_cannot_run_is_refused_in_one_line(check, kernels, monkeypatch):
    def fail(*_):
        raise RuntimeError("no compiler\nand a long story")

    monkeypatch.setattr(kernels, "embed", fail)
    with pytest.raises(StartupError, match=r"The embed kernel .* does not run \(no compiler\)\.$"):
        check()
