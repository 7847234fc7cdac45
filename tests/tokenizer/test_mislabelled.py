"""A byte-level tokenizer whose config names Llama 2's class, as DeepSeek-R1-Distill-Llama's does.

transformers before 5.22 rebuilds it as SentencePiece, which drops every space with no error.
"""

import json

import pytest
from tokenizers import Tokenizer

from tests.support.tokenizers import write_byte_level_tokenizer
from tests.tokenizer.harness import running

TEXT = "Hello world, Carol has  the café\n"


@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "LlamaTokenizer"])
def test_it_keeps_its_spaces(tmp_path, name):
    write_byte_level_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tokenizer_class": name}))
    expected = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids
    with running(tmp_path) as harness:
        assert harness.ids(TEXT) == expected
        assert harness.decode(expected) == TEXT
