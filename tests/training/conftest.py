import pytest

from lockstep import LLM
from tests.support.models import write_model
from tests.support.tokenizers import write_byte_level_tokenizer


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny Llama, stored in bfloat16, with a tokenizer."""
    folder = tmp_path_factory.mktemp("policy")
    size = write_byte_level_tokenizer(folder)
    write_model(folder, size, hidden_size=84, tie_word_embeddings=True, attention_dropout=0.3)
    return str(folder)


@pytest.fixture(scope="session")
def llm(folder):
    """Tests leave any weights in it."""
    with LLM(folder, speculate=3, threads=1) as llm:
        yield llm
