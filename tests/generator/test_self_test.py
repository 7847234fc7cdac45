"""At start-up, a faulty kernel is refused by name."""

from pathlib import Path

import pytest
import torch

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.interface import Rows
from lockstep_generator.kernels.lora import LoraLimits
from lockstep_generator.models.config import read_config
from lockstep_generator.startup.self_test import _TRIALS, self_test
from lockstep_generator.startup.self_test.attention import suffix_trial
from lockstep_generator.startup.self_test.inputs import Inputs
from lockstep_generator.startup.self_test.trial import fault_in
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


def try_only(monkeypatch, kernel):
    """The other kernels' trials are slow on Triton's interpreter."""
    trials = [each for each in _TRIALS if each.__name__ == kernel]
    monkeypatch.setattr("lockstep_generator.startup.self_test._TRIALS", trials)


def assert_only_prefixes_show_it(check, kernels, target):
    config = read_config("target", Path(target))
    inputs = Inputs(kernels, config, torch.bfloat16)
    assert fault_in(suffix_trial(inputs, config.layers[0].mixer), kernels, inputs.tolerance) is None
    with pytest.raises(StartupError, match=r"The attention kernel .* batches of (5|37) and"):
        check()


@pytest.mark.parametrize("tile", [4, 5, 16, 37, 64])
def test_attention_that_later_rows_of_a_tile_disturb_is_refused(
    check, kernels, target, monkeypatch, tile
):
    if tile != 16 and kernels.graph_sizes:
        pytest.skip("the choice of prefixes is the same on every backend")
    sound = kernels.attention

    def faulty(qkv, rotary, cache, slots, rows, out, *options):
        sound(qkv, rotary, cache, slots, rows, out, *options)
        out[:-1] *= torch.where(rows.positions[1:] % tile > 0, 1 + 2**-7, 1)[:, None]

    monkeypatch.setattr(kernels, "attention", faulty)
    monkeypatch.setattr(kernels, "capture", lambda run: run)  # So that a replay has the fault too.
    assert_only_prefixes_show_it(check, kernels, target)


def test_a_model_whose_layers_all_slide_is_tried_with_its_own_window(
    kernels, monkeypatch, tmp_path
):
    """The trials' short window leaves too few keys for a GPU to split them."""
    sound = kernels.attention

    def faulty(qkv, rotary, cache, slots, rows, out, options):
        sound(qkv, rotary, cache, slots, rows, out, options)
        if options.window > 256 and len(rows) == 1:
            out *= 1 + 2**-7

    try_only(monkeypatch, "attention")
    monkeypatch.setattr(kernels, "attention", faulty)
    options = {"sliding_window": 4096, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = read_config("mistral", write_config(tmp_path, "mistral", **options))
    with pytest.raises(StartupError, match="between batches of 1 and 260"):
        self_test(kernels, config, torch.bfloat16)


def test_a_dot_that_a_zero_weight_disturbs_is_refused(check, kernels, target, monkeypatch):
    """As if a tensor core lost the low bits of a sum to a large value that it multiplies by 0."""
    if kernels.name.startswith("cpu") or kernels.device.type != "cpu":
        pytest.skip("only Triton's interpreter lets tl.dot be replaced")
    from triton.runtime.interpreter import InterpreterBuilder

    from tests.generator.cuda.interpreter import _widened

    sound = InterpreterBuilder.create_dot

    def faulty(builder, a, b, *rest):
        sums, zero = sound(builder, a, b, *rest), _widened(a) == 0
        if 0 <= _widened(a).min() <= _widened(a).max() <= 1:  # Softmax's weights.
            sums.data += 2**-24 * (zero[:, :, None] * abs(_widened(b))).max(axis=1)
        return sums

    monkeypatch.setattr(InterpreterBuilder, "create_dot", faulty)
    assert_only_prefixes_show_it(check, kernels, target)


def test_logits_that_follow_the_batch_are_refused(kernels, monkeypatch, tmp_path):
    """In Qwen2, whose qkv has a bias, no layer has a matmul like the head's on any backend."""
    config, sound = read_config("qwen2", write_config(tmp_path, "qwen2")), kernels.linear

    def faulty(x, matrix, out, add=False):
        sound(x, matrix, out, add=add)
        is_plain = not add and matrix.bias is None and not matrix.activation
        if is_plain and out.dtype == torch.float32 and len(out) == 1:
            out *= 1 + 2**-23

    monkeypatch.setattr(kernels, "linear", faulty)
    with pytest.raises(StartupError, match=r"The linear kernel .* between batches of 1 and"):
        self_test(kernels, config, torch.bfloat16)


@pytest.mark.parametrize("kernel", ["append", "next_ids"])
def test_a_kernel_that_moves_no_ids_is_refused(check, kernels, monkeypatch, kernel):
    try_only(monkeypatch, kernel)
    monkeypatch.setattr(kernels, kernel, lambda *_: None)
    with pytest.raises(StartupError, match=rf"The {kernel} kernel .* disagrees with torch\.$"):
        check()


def test_a_sampler_that_takes_a_padding_row_is_refused(check, kernels, monkeypatch):
    sound = kernels.sample

    def faulty(logits, slots, rows, *out):
        sound(logits, slots, Rows(rows.slots.clamp_min(0), rows.positions), *out)

    try_only(monkeypatch, "sample")
    monkeypatch.setattr(kernels, "sample", faulty)
    monkeypatch.setattr(kernels, "capture", lambda run: run)
    with pytest.raises(StartupError, match=r"The sample kernel .* writes to a padding row\.$"):
        check()


@pytest.fixture
def check_lora(kernels, target, monkeypatch):
    monkeypatch.setattr(kernels, "graph_sizes", kernels.graph_sizes[:3])  # Spares the interpreter.
    config = read_config("target", Path(target))

    def check(kernel):
        try_only(monkeypatch, kernel)
        return self_test(kernels, config, torch.bfloat16, (), LoraLimits(1, 8))

    return check


@pytest.mark.parametrize("kernel", ["lora", "embed_lora"])
def test_sound_lora_kernels_pass(check_lora, kernel):
    assert check_lora(kernel) is None


def test_a_matmul_that_drops_its_adapters_is_refused(check_lora, kernels, monkeypatch):
    sound = kernels.linear
    monkeypatch.setattr(kernels, "linear", lambda *given, add, lora=None: sound(*given, add=add))
    with pytest.raises(StartupError, match=r"The lora kernel .* disagrees with torch\.$"):
        check_lora("lora")


def test_a_matmul_whose_adapters_disturb_the_base_model_is_refused(
    check_lora, kernels, monkeypatch
):
    sound = kernels.linear

    def faulty(x, matrix, out, add, lora=None):
        sound(x, matrix, out, add=add, lora=lora)
        out *= 1 + 2**-23 * bool(lora)

    monkeypatch.setattr(kernels, "linear", faulty)
    monkeypatch.setattr(kernels, "capture", lambda run: run)
    with pytest.raises(StartupError, match=r"The lora kernel .* a row that has no adapter\.$"):
        check_lora("lora")


def test_an_embedding_that_drops_its_adapters_is_refused(check_lora, kernels, monkeypatch):
    monkeypatch.setattr(kernels, "embed_lora", lambda *_: None)
    with pytest.raises(StartupError, match=r"The embed_lora kernel .* disagrees with torch\.$"):
        check_lora("embed_lora")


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
