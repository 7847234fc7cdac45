"""An adapter is read exactly as it was meant, or refused with the cause."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lockstep._service.startup import StartupError
from lockstep_generator.models.adapters.peft import adapter_from_tensors, read_adapter
from tests.support.adapters import PREFIX, random_adapter, save_adapter, write_adapter
from tests.support.hub import MockHub
from tests.support.models import write_model

Q = f"{PREFIX}model.layers.1.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


@pytest.fixture(scope="module")
def store(workshop):
    return workshop.models(allow_updates=True).target.adapters


@pytest.fixture
def folder(target, tmp_path):
    return Path(write_adapter(tmp_path / "adapter", target))


def digest(config, tensors):
    return adapter_from_tensors("tuned", config, tensors).digest


def test_the_digest_follows_the_values_and_the_scale_and_nothing_else(target):
    config, tensors = random_adapter(target)
    narrow = {key: it.bfloat16() for key, it in tensors.items()}
    same = digest(config, narrow)
    assert digest(config, {key: it.float() for key, it in reversed(narrow.items())}) == same
    idle = {"lora_dropout": 0.1, "revision": "v2", "use_dora": False, "new_option": None}
    assert digest(config | idle, narrow) == same
    others = ({"lora_alpha": 9}, {"use_rslora": True}, {"alpha_pattern": {"1.mlp.up_proj": 1}})
    digests = {same, digest(config, tensors), *(digest(config | it, narrow) for it in others)}
    assert len(digests) == 5


def test_a_bom_crlf_and_a_pickle_left_beside_it_change_nothing(folder):
    clean, path = read_adapter(str(folder)).digest, folder / "adapter_config.json"
    text = json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n")
    path.write_bytes(text.encode("utf-8-sig"))
    (folder / "adapter_model.bin").write_text("an older save")
    assert read_adapter(f"{folder}/").digest == clean


def test_an_adapter_is_fetched_from_the_hub(folder, tmp_path):
    script = (
        "from lockstep_generator.models.adapters.peft import read_adapter\n"
        "print(read_adapter('someone/tuned').digest)"
    )
    with MockHub() as hub:
        hub.push("someone/tuned", {it.name: it.read_bytes() for it in folder.iterdir()})
        env = os.environ | hub.environment(tmp_path / "cache")
        done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True)
    assert done.stdout.decode().split() == [read_adapter(str(folder)).digest], done.stderr


def test_a_folder_that_lacks_something_says_what(folder):
    weights = folder / "adapter_model.safetensors"
    with pytest.raises(StartupError, match=r"no adapter_config\.json\. Its subfolder 'adapter'"):
        read_adapter(str(folder.parent))
    with pytest.raises(StartupError, match="names a file"):
        read_adapter(str(weights))
    with pytest.raises(StartupError, match=r"^The adapter .* is neither a folder nor"):
        read_adapter(str(folder / "missing"))
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"adapter_model\.safetensors cannot be read"):
        read_adapter(str(folder))
    weights.rename(folder / "adapter_model.bin")
    with pytest.raises(StartupError, match="weights must be safetensors"):
        read_adapter(str(folder))


def test_an_adapter_that_is_given_as_the_model_is_sent_to_the_flag(workshop, folder):
    with pytest.raises(StartupError, match="--lora"):
        workshop.models(model=str(folder))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"use_something_new": True}, "sets 'use_something_new'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "sets 'layer_replication'"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"r": 8}, "calls for .* rank 8"),
        ({"r": 0}, "calls for .* rank 0"),
        ({"r": "4"}, "'4' as r"),
        ({"lora_alpha": None}, "None as lora_alpha"),
        ({"lora_alpha": float("nan")}, "nan as lora_alpha"),
        ({"use_rslora": "false"}, "'false' as use_rslora"),
        ({"rank_pattern": {"q_proj": 2}}, r"q_proj\.lora_A\.weight' .* rank 2"),
        ({"alpha_pattern": ["q_proj"]}, "as alpha_pattern"),
        ({"alpha_pattern": {"(": 2}}, "pattern that cannot be used"),
        ({"target_modules": [1]}, "as target_modules"),
        ({"target_modules": ["q_proj"]}, r"k_proj', which its config leaves out"),
        ({"layers_to_transform": [0]}, r"layers\.1\..*which its config leaves out"),
        ({"target_modules": ".*(proj|head)"}, "no tensors for 'lm_head'"),
    ],
    ids=lambda it: ",".join(it) if isinstance(it, dict) else "",
)
def test_a_wrong_config_is_refused(store, target, options, message):
    with pytest.raises(StartupError, match=f"^The adapter 'tuned' .*{message}"):
        store.check("a", adapter_from_tensors("tuned", *random_adapter(target, **options)))


def test_a_pattern_that_would_never_end_is_refused(target, monkeypatch):
    monkeypatch.setattr("lockstep_generator.models.adapters.options._MATCH_SECONDS", 0.05)
    with pytest.raises(StartupError, match=r"pattern that cannot be used.*timed out"):
        digest(*random_adapter(target, rank_pattern={r"(.|.|..)*\3[0-9]": 2}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({B: None}, f"{A}', but not the B"),
        ({A: None, B: None}, "no tensors for 'model.layers.1.self_attn.q_proj'"),
        ({A: torch.full((4, 78), torch.inf)}, f"{A}' that is not finite"),
        ({B: torch.full((132, 4), 3e38)}, f"{B}' that is not finite"),
        ({A: torch.ones(4, 78, dtype=torch.int8)}, f"{A}' as torch.int8"),
        ({A: torch.ones(0)}, f"{A}' as torch.float32"),
        ({A: torch.ones(4, 80)}, "80 inputs and 132 outputs, .* another base model"),
        ({f"{Q}.lora_B.bias": torch.ones(132)}, "lora_B.bias', which plain LoRA does not use"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(132)}, "lora_magnitude_vector"),
        ({f"{Q}.base_layer.weight": torch.ones(132, 78)}, "base_layer.weight', which plain"),
        ({f"{PREFIX}model.norm.weight": torch.ones(78)}, "norm.weight', which plain"),
        ({f"{PREFIX}lm_head.weight": torch.ones(215, 78)}, "lm_head.weight' with other values"),
        ({f"{Q}.lora_A.other.weight": torch.ones(4, 78)}, "has both"),
    ],
    ids=lambda it: it[-24:] if isinstance(it, str) else "",
)
def test_a_wrong_tensor_is_named(store, target, changes, message):
    config, tensors = random_adapter(target)
    tensors = {key: it for key, it in (tensors | changes).items() if it is not None}
    with pytest.raises(StartupError, match=message):
        store.check("a", adapter_from_tensors("tuned", config, tensors))


@pytest.mark.parametrize(
    "shape",
    [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"intermediate_size": 64}],
    ids=str,
)
def test_an_adapter_of_another_model_is_refused(store, tmp_path, shape):
    weights = adapter_from_tensors("tuned", *random_adapter(write_model(tmp_path, **shape)))
    with pytest.raises(StartupError, match=r"model\.layers\..*another base model"):
        store.check("a", weights)


def test_a_saved_table_cannot_be_compared_with_a_quantized_one(workshop, target, tmp_path):
    config, tensors = random_adapter(target)
    copy = {f"{PREFIX}lm_head.base_layer.weight": torch.ones(211, 78)}
    lora = (("a", save_adapter(tmp_path, config, tensors | copy)),)
    with pytest.raises(StartupError, match="save_embedding_layers=False"):
        workshop.models(quantize="int8", lora=lora)
