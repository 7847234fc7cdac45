import pytest

from lockstep import Client
from tests.support.scripted_stack import scripted_stack
from tests.support.tokenizers import write_byte_level_tokenizer


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with scripted_stack(tmp_path_factory.mktemp("bytes"), write_byte_level_tokenizer) as stack:
        yield stack


@pytest.fixture
def generator(stack):
    stack.generator.reset()
    yield stack.generator
    stack.generator.wait_until(running=0)


@pytest.fixture
def client(stack, generator):
    with Client(**stack.addresses) as client:
        yield client
