import codecs
import json

import httpx
import pytest
from huggingface_hub import errors

from lockstep._service import hub
from lockstep._service.startup import StartupError
from tests.support.tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer

RESPONSE = httpx.Response(404, request=httpx.Request("GET", "http://hub.invalid"))


def test_a_folder_is_used_as_it_is(tmp_path):
    assert hub.fetch(str(tmp_path), "any") == tmp_path


def test_a_name_is_downloaded_quietly(capsys):
    folder = hub.fetch("openai-community/gpt2", None)
    assert json.loads((folder / "config.json").read_text())["model_type"] == "gpt2"
    assert "Fetching" not in capsys.readouterr().err


@pytest.mark.parametrize("model", ["./no/such/folder", "~no-such-user/model", "x" * 5000], ids=len)
def test_what_can_be_no_name_needs_no_network(model):
    with pytest.raises(StartupError, match="neither a folder nor a Hugging Face name"):
        hub.fetch(model, None)


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (errors.GatedRepoError("401", response=RESPONSE), "is gated"),
        (errors.RepositoryNotFoundError("404", response=RESPONSE), "was not found"),
        (errors.RevisionNotFoundError("404", response=RESPONSE), "has no revision 'v2'"),
        (ConnectionError("No route.\nAdvice"), "could not be downloaded (No route)."),
    ],
)
def test_each_failure_is_one_sentence(monkeypatch, error, words):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(hub, "snapshot_download", fail)
    with pytest.raises(StartupError) as caught:
        hub.fetch("owner/name", "v2")
    assert str(caught.value).startswith("The model 'owner/name' ")
    assert words in str(caught.value)


def test_the_vocabulary_hash_follows_the_ids_and_not_the_layout(tmp_path):
    assert hub.vocabulary_hash(tmp_path) == ""
    write_byte_level_tokenizer(tmp_path)
    first, path = hub.vocabulary_hash(tmp_path), tmp_path / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()), sort_keys=True))
    assert hub.vocabulary_hash(tmp_path) == first
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert hub.vocabulary_hash(tmp_path) == first
    write_sentencepiece_tokenizer(tmp_path)
    assert hub.vocabulary_hash(tmp_path) not in ("", first)
    path.write_text("{")
    with pytest.raises(StartupError, match="cannot be read"):
        hub.vocabulary_hash(tmp_path)
