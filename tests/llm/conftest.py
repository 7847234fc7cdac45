import pytest

from lockstep import LLM
from tests.support.models import write_model
from tests.support.tokenizers import write_byte_level_tokenizer


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its tokenizer adds no BOS, and its context is 256 tokens."""
    folder = tmp_path_factory.mktemp("llm")
    return write_model(folder, write_byte_level_tokenizer(folder))


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, device="cpu", threads=1) as llm:
        yield llm
