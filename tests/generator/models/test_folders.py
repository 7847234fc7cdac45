"""A folder as people really leave it means what it means to transformers."""

import codecs
import json
import shutil

import pytest
from transformers import AutoTokenizer

from lockstep._service.startup import StartupError
from lockstep_generator.data.request import Constraint, Request, Sampling
from lockstep_generator.models.config import read_config
from lockstep_generator.startup import loading
from tests.support.engines import run_one
from tests.support.families import write_config
from tests.support.models import write_model
from tests.support.reference import largest_error
from tests.support.tokenizers import write_byte_level_tokenizer

INDEX = "model.safetensors.index.json"


def write_json(path, content):
    path.write_text(json.dumps(content))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


@pytest.fixture
def saved_twice(tmp_path):
    """Shards of seed 1 with their index, and a single file of seed 0, which is the target's."""
    return write_model(write_model(tmp_path / "twice", seed=1, shards=2))


@pytest.fixture
def chat_model(tmp_path):
    """Its tokenizer's end token is <|im_end|>, 2."""
    return write_model(tmp_path, write_byte_level_tokenizer(tmp_path))


def test_a_single_file_comes_before_shards(workshop, saved_twice):
    model = str(saved_twice)
    assert largest_error(workshop.engine(model=model), model, (5, 6, 7), 2) < 0.03
    (saved_twice / "model-0.safetensors").unlink()  # As saving in one file may do.
    (saved_twice / INDEX).write_text("{")
    assert workshop.models(model=model).fingerprint == workshop.models().fingerprint


@pytest.mark.parametrize("named", [INDEX, "tuned/weights.safetensors"])
def test_transformers_weights_comes_before_both(workshop, saved_twice, tmp_path, named):
    other = write_model(tmp_path / "other", seed=1)
    (saved_twice / "tuned").mkdir()
    shutil.copy(other / "model.safetensors", saved_twice / "tuned/weights.safetensors")
    edit_json(saved_twice / "config.json", transformers_weights=named)
    model = str(saved_twice)
    assert workshop.models(model=model).fingerprint == workshop.models(model=str(other)).fingerprint
    assert largest_error(workshop.engine(model=model), model, (5, 6, 7), 2) < 0.03


@pytest.mark.parametrize(
    ("removed", "named", "cause"),
    [
        (["model.safetensors", "model-1.safetensors"], None, "missing the shard model-1.safet"),
        (
            ["model.safetensors", INDEX],
            None,
            f"the shard model-0.safetensors, but is missing {INDEX}",
        ),
        (["model.safetensors"], "model.safetensors", "missing model.safetensors, which its config"),
        ([INDEX], INDEX, f"missing {INDEX}, which its config"),
        ([], "weights.bin", "'weights.bin', and weights must be safetensors"),
        ([], "../twice/model.safetensors", "outside its folder"),
    ],
)
def test_a_file_that_is_missing_is_named(workshop, saved_twice, removed, named, cause):
    for file in removed:
        (saved_twice / file).unlink()
    edit_json(saved_twice / "config.json", transformers_weights=named)
    with pytest.raises(StartupError, match=cause):
        workshop.models(model=str(saved_twice))


@pytest.mark.parametrize(
    ("has_single", "named", "downloaded"),
    [
        (True, None, ["model"]),
        (False, None, ["model-0", "model-1"]),
        (True, "tuned.safetensors.index.json", ["model-0", "model-1"]),
    ],
)
def test_only_the_weights_that_count_are_downloaded(
    workshop, saved_twice, tmp_path, monkeypatch, has_single, named, downloaded
):
    def fetch(_name, _revision, files=("config.json", INDEX)):
        for file in files:
            if (saved_twice / file).is_file():
                shutil.copy(saved_twice / file, snapshot)
        return snapshot

    (snapshot := tmp_path / "snapshot").mkdir()
    shutil.copy(saved_twice / INDEX, saved_twice / "tuned.safetensors.index.json")
    edit_json(saved_twice / "config.json", transformers_weights=named)
    if not has_single:
        (saved_twice / "model.safetensors").unlink()
    expected = workshop.models(model=str(saved_twice)).fingerprint
    monkeypatch.setattr(loading, "fetch", fetch)
    assert workshop.models(model="owner/model").fingerprint == expected
    assert sorted(path.stem for path in snapshot.glob("*.safetensors")) == downloaded


def test_the_tokenizers_end_token_ends_an_answer_too(workshop, chat_model):
    def fingerprint(ends):
        write_json(chat_model / "generation_config.json", {"eos_token_id": ends})
        return workshop.models(model=str(chat_model)).fingerprint

    assert fingerprint(2) != fingerprint([0, 2]) == fingerprint(0)
    engine = workshop.engine(model=str(chat_model))
    for end in (0, 2):
        request = Request((5,), Sampling(logit_bias={end: 100}), max_tokens=9)
        assert run_one(engine, request).ids == [end]


@pytest.mark.parametrize(
    ("settings", "older_map", "end"),
    [
        ({"eos_token": {"__type": "AddedToken", "content": "<|im_start|>"}}, None, 1),
        ({}, {"eos_token": {"content": "<|im_start|>"}}, 1),
        ({"added_tokens_decoder": {}}, {"eos_token": "<|im_start|>"}, 2),
        ({"eos_token": "!"}, None, 3 + ord("!")),
        ({"eos_token": None}, None, None),
    ],
)
def test_the_tokenizers_end_token_is_the_one_that_transformers_finds(
    chat_model, settings, older_map, end
):
    edit_json(chat_model / "config.json", eos_token_id=0)
    edit_json(chat_model / "tokenizer_config.json", **settings)
    if older_map:
        write_json(chat_model / "special_tokens_map.json", older_map)
    assert AutoTokenizer.from_pretrained(chat_model).eos_token_id == end
    assert read_config("model", chat_model).end_token_ids == ((0, end) if end else (0,))


def test_json_files_with_a_bom(workshop, tmp_path):
    def served():
        request = Request(
            (5,), max_tokens=9, logprobs=1, constraint=Constraint("regex", "[a-z]{3}")
        )
        models = workshop.models(model=str(tmp_path))
        answer = run_one(workshop.engine(model=str(tmp_path)), request)
        return models.fingerprint, models.vocabulary_hash, answer.bits

    write_model(tmp_path, write_byte_level_tokenizer(tmp_path), shards=2)
    write_json(tmp_path / "generation_config.json", {"eos_token_id": 0})
    write_json(tmp_path / "special_tokens_map.json", {"eos_token": "<|im_start|>"})
    clean = served()
    for path in tmp_path.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert served() == clean


@pytest.mark.parametrize(
    ("family", "name"), [("qwen2", "Qwen2ForCausalLM"), ("gpt2", "GPT2LMHeadModel")]
)
def test_the_name_that_fsdp_gives_a_class(tmp_path, family, name):
    def read(architecture):
        return read_config("model", write_config(tmp_path, family, architectures=[architecture]))

    assert read(f"FSDP{name}") == read(name)
    with pytest.raises(StartupError, match="FSDPQwen2ForSequenceClassification"):
        read("FSDPQwen2ForSequenceClassification")
