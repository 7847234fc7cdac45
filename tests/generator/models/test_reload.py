"""A loaded decoder takes another checkpoint into the memory that it holds, as a fresh one would."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lockstep._service.startup import StartupError
from lockstep_generator.data.request import Request
from lockstep_generator.kernels.interface import Rows
from lockstep_generator.models.config import read_config
from lockstep_generator.models.decoder import Decoder
from lockstep_generator.models.formats.quantizing import QuantizingCheckpoint
from lockstep_generator.models.formats.safetensors import SafetensorsCheckpoint
from tests.support import kernels as call
from tests.support.families import write_family
from tests.support.models import edit_weights, write_model
from tests.support.reference import reference

IDS = (5, 90, 17, 3, 200)


def checkpoint(folder, dtype="auto", bits=None):
    stored = SafetensorsCheckpoint("model", Path(folder), dtype)
    return QuantizingCheckpoint(stored, read_config("", Path(folder)), bits) if bits else stored


def load(kernels, folder, **options):
    weights = checkpoint(folder, **options)
    return Decoder(kernels, read_config("model", Path(folder)), weights), weights.digest


def changed(folder, copy, edit):
    return edit_weights(shutil.copytree(folder, copy), edit)


def trained(weights):
    for seed, weight in enumerate(weights.values()):
        weight += 0.05 * call.randn(*weight.shape, seed=seed)


class Pass:
    """One captured forward pass, up to its logits."""

    def __init__(self, decoder):
        kernels = decoder.kernels
        self.model = decoder.allocate(pages=1, max_rows=len(IDS), max_length=16)
        self.slots = call.filled_slots(kernels, [Request(IDS)], 211, 16)
        self.rows = Rows(*(call.integers(kernels, it) for it in ([0] * 5, range(5))))
        self.out = call.blank(kernels, len(IDS), 211, torch.float32)
        self.replay = kernels.capture(self.run)

    def run(self, tap=None):
        self.model.forward(self.slots, self.rows, tap=tap)
        self.model.logits(self.rows.positions, self.out, tap=tap)

    def logits(self):
        self.replay()
        return self.out.cpu().clone()


@pytest.mark.parametrize(
    ("family", "bits"),
    [
        *[("llama", 8), ("phi3", None), ("gemma3_text", None), ("gpt2", None)],
        *[("gpt_oss", None), ("mixtral", 4), ("glm4_moe", None), ("qwen3_next", None)],
    ],
)
def test_a_captured_pass_then_has_the_bits_and_digest_of_a_fresh_start(
    kernels, tmp_path, family, bits
):
    old = write_family(tmp_path / "old", family, torch.bfloat16)
    new = changed(old, tmp_path / "new", trained)
    (decoder, _), (fresh, digest) = (load(kernels, it, bits=bits) for it in (old, new))
    captured = Pass(decoder)
    before, checked, reloaded = captured.logits(), *(checkpoint(new, bits=bits) for _ in range(2))

    decoder.check(checked)
    call.assert_same_bits(captured.logits(), before)
    decoder.reload(reloaded)
    call.assert_same_bits(captured.logits(), Pass(fresh).logits())
    assert not torch.equal(captured.logits(), before)
    assert checked.digest == reloaded.digest == digest
    stored = load_file(Path(old) / "model.safetensors")
    assert decoder.shapes == {key: it.shape for key, it in stored.items()}


def test_the_new_checkpoint_may_have_another_root(kernels, target, tmp_path):
    def without_root(weights):
        for key in list(weights):
            weights[key.removeprefix("model.")] = weights.pop(key)

    decoder, digest = load(kernels, target)
    weights = checkpoint(changed(target, tmp_path / "new", without_root))
    decoder.check(weights)
    assert weights.digest == digest


def test_what_would_not_fit_in_place_is_named(kernels, target, tmp_path):
    decoder, _ = load(kernels, target)
    for options in ({"bits": 8}, {"dtype": "float16"}):
        with pytest.raises(StartupError, match=r"model\.embed_tokens\.weight cannot replace"):
            decoder.check(checkpoint(target, **options))
    with pytest.raises(StartupError, match=r"model\.layers\.0\.mlp\.gate_proj\.weight is .*151"):
        decoder.check(checkpoint(write_model(tmp_path, intermediate_size=151)))


def test_a_head_cannot_become_tied_or_untied(kernels, tmp_path):
    tied = write_model(tmp_path / "tied", tie_word_embeddings=True)
    head = {"lm_head.weight": torch.ones(211, 78, dtype=torch.bfloat16)}
    apart = changed(tied, tmp_path / "apart", lambda weights: weights.update(head))
    with pytest.raises(StartupError, match=r"lm_head\.weight differs from model\.embed_tokens"):
        load(kernels, tied)[0].check(checkpoint(apart))
    with pytest.raises(StartupError, match="has a head of its own"):
        load(kernels, apart)[0].check(checkpoint(tied))


def test_a_tap_sees_each_layers_output(kernels, target):
    seen, expected, model = [], [], reference(target)
    Pass(load(kernels, target)[0]).run(lambda residual: seen.append(residual.cpu().clone()))
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _layer, _inputs, out: expected.append(out[0]))
    model(torch.tensor([IDS]))
    torch.testing.assert_close(seen, expected, atol=0.05, rtol=0.05)
