"""What `LLM` refuses, and in which words."""

import pytest

from lockstep import LLM
from lockstep._service import commands
from lockstep.llm import StartupError
from lockstep.llm.keywords import read_keywords


def test_keywords_are_the_flags_of_both_services(tmp_path):
    flags = {"draft": tmp_path, "speculate": 3, "no_prefix_cache": True, "tool_format": "hermes"}
    settings = read_keywords(tmp_path, flags | {"max_model_len": None})
    assert (settings.model, settings.draft) == (str(tmp_path), str(tmp_path))
    assert (settings.speculate, settings.no_prefix_cache) == (3, True)
    assert (settings.tool_format, settings.max_model_len) == ("hermes", None)


def test_updates_need_no_flag():
    assert read_keywords("name", {}).allow_updates
    assert not read_keywords("name", {"allow_updates": False}).allow_updates


@pytest.mark.parametrize(
    ("flags", "kind", "words"),
    [
        ({"max_model_length": 9}, TypeError, "'max_model_length'. Did you mean 'max_model_len'"),
        ({"served_model_name": "a"}, TypeError, "no flag 'served_model_name'"),
        ({"port": 8000}, TypeError, "port is only for a server"),
        ({"max_model_len": 0}, ValueError, "max_model_len: '0' is not an integer from 1"),
        ({"max_model_len": 2.5}, ValueError, "max_model_len"),
        ({"threads": True}, ValueError, "threads"),
        ({"device": "gpu"}, ValueError, "device: 'gpu' is not auto, cpu or cuda"),
        ({"max_model_len": 257}, StartupError, "the model's context is 256 tokens"),
    ],
)
def test_a_wrong_keyword_is_named(model, flags, kind, words):
    with pytest.raises(kind, match=words):
        LLM(model, **flags)


@pytest.mark.parametrize("name", ["", None, 7])
def test_a_model_is_needed(name):
    with pytest.raises(ValueError, match="model must be"):
        LLM(name)


def test_a_folder_that_is_no_model(tmp_path):
    with pytest.raises(StartupError, match=r"has no tokenizer\.json"):
        LLM(tmp_path)


def test_the_base_install_is_told_what_it_lacks(model, monkeypatch):
    monkeypatch.setattr(commands, "find_spec", lambda name: None if name == "torch" else name)
    with pytest.raises(StartupError, match=r"needs torch: .* '\.\[generator\]'"):
        LLM(model)
