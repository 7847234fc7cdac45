import codecs
import json

import pytest
from huggingface_hub import constants

from lockstep._service import hub
from lockstep._service.startup import StartupError
from tests.support.hub import MockHub
from tests.support.tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer

MODEL = "owner/name"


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


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    with MockHub() as mock:
        mock.push(MODEL, {"config.json": "old config", "model.safetensors": "old weights"})
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", mock.url)
        template = mock.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        restart()
        yield mock
    restart()


def restart():
    """Forget what a new process would not know."""
    hub._description.cache_clear()


def weights(revision=None):
    return (hub.fetch(MODEL, revision, ["model.safetensors"]) / "model.safetensors").read_text()


def refusal(model=MODEL, revision=None):
    with pytest.raises(StartupError) as caught:
        hub.fetch(model, revision)
    return str(caught.value)


def test_every_template_is_downloaded_and_no_code_or_weights(mock_hub):
    wanted = {"config.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"}
    mock_hub.push(MODEL, {name: name for name in (*wanted, "model.py", "model.safetensors")})
    folder = hub.fetch(MODEL, None)
    assert {str(it.relative_to(folder)) for it in folder.rglob("*") if it.is_file()} == wanted


def test_a_file_that_the_model_lacks_is_no_warning_and_needs_no_hub(mock_hub, caplog):
    folder = hub.fetch(MODEL, None, ["absent.safetensors"])
    assert caplog.text == ""
    mock_hub.failure = 503
    assert hub.fetch(MODEL, None, ["absent.safetensors"]) == folder


def test_a_process_stays_on_one_commit_while_main_moves(mock_hub):
    folder, commit = hub.fetch(MODEL, None), hub.pinned_revision(MODEL, None)
    mock_hub.push(MODEL, {"config.json": "new config", "model.safetensors": "new weights"})
    assert (weights(), hub.fetch(MODEL, None)) == ("old weights", folder)
    assert (folder / "model.safetensors").is_file()
    restart()
    assert (weights(commit), weights()) == ("old weights", "new weights")


@pytest.mark.parametrize("failure", ["silence", 503, 404])
@pytest.mark.parametrize("pinned", [False, True])
def test_the_cache_stands_in_for_a_failing_hub(mock_hub, monkeypatch, caplog, failure, pinned):
    weights()
    commit = hub.pinned_revision(MODEL, None)
    restart()
    monkeypatch.setattr(hub, "_SECONDS_IF_CACHED", 0.1)
    mock_hub.failure = failure
    assert weights(commit if pinned else None) == "old weights"
    assert f"using the cached commit {commit[:12]}" in caplog.text


def test_a_hub_that_falls_silent_after_its_first_answer(mock_hub, monkeypatch):
    folder = hub.fetch(MODEL, None)
    restart()
    monkeypatch.setattr(hub, "_SECONDS", 0.1)
    mock_hub.failure, mock_hub.answers_before_failure = "silence", 1
    assert hub.fetch(MODEL, None) == folder


def test_a_silent_hub_and_no_cache_is_an_error(mock_hub, monkeypatch):
    monkeypatch.setattr(hub, "_SECONDS", 0.1)
    mock_hub.failure = "silence"
    assert (
        refusal() == f"The model {MODEL!r} could not be downloaded from Hugging Face (timed out)."
    )


def test_offline_mode_uses_the_cache_quietly(mock_hub, monkeypatch, caplog):
    weights()
    restart()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (weights(), caplog.text) == ("old weights", "")
    assert "HF_HUB_OFFLINE forbids a download" in refusal("owner/other")


def test_each_refusal_is_one_sentence(mock_hub):
    assert refusal(revision="v2") == f"The model {MODEL!r} has no revision 'v2'."
    assert "'owner/other' is not a folder and was not found" in refusal("owner/other")
    mock_hub.failure = 403
    assert f"{MODEL!r} is gated" in refusal()


def gguf_files(tag="Q4_K_M", revision=None):
    """The texts of all that is now beside the file."""
    file = hub.fetch_gguf(f"{MODEL}:{tag}", revision)
    return [it.read_text() for it in sorted(file.parent.iterdir())]


def test_a_tag_downloads_its_splits_and_no_other_file(mock_hub):
    splits = {f"Q8_0/m[1]-Q8_0-0000{n}-of-00002.gguf": f"part {n}" for n in (1, 2)}
    mock_hub.push(MODEL, {"m-Q4_K_M.gguf": "small", "m-F16.gguf": "large"} | splits)
    assert gguf_files() == ["small"]
    assert gguf_files("q8_0") == ["part 1", "part 2"]
    with pytest.raises(StartupError, match=r"no GGUF file for 'Q5_0': it has .*m-F16\.gguf"):
        gguf_files("Q5_0")
    with pytest.raises(StartupError, match="'owner/other' is not a folder and was not found"):
        hub.fetch_gguf("owner/other:Q8_0", None)


def test_a_tag_stays_on_its_pinned_commit(mock_hub):
    commit = mock_hub.push(MODEL, {"m-Q4_K_M.gguf": "old"})
    assert hub.pinned_revision(f"{MODEL}:Q4_K_M", None) == commit
    mock_hub.push(MODEL, {"renamed-Q4_K_M.gguf": "new"})
    assert gguf_files() == ["old"]
    restart()
    assert (gguf_files(revision=commit), gguf_files()) == (["old"], ["new"])


@pytest.mark.parametrize("failure", ["silence", 503, "offline"])
@pytest.mark.parametrize("pinned", [False, True])
def test_the_cache_stands_in_for_a_tag(mock_hub, monkeypatch, failure, pinned):
    commit = mock_hub.push(MODEL, {"m-Q4_K_M.gguf": "cached", "m-Q8_0.gguf": "not cached"})
    gguf_files()
    restart()
    monkeypatch.setattr(hub, "_SECONDS_IF_CACHED", 0.1)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", failure == "offline")
    mock_hub.failure = 503 if failure == "offline" else failure
    assert gguf_files(revision=commit if pinned else None) == ["cached"]
    with pytest.raises(StartupError, match=r"could not be downloaded|forbids a download"):
        gguf_files("Q8_0")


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
