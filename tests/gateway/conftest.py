import pytest

from tests.support.scripted_gateway import gateway_over
from tests.support.scripted_stack import scripted_stack
from tests.support.tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer


def _served(folder, write_tokenizer):
    with scripted_stack(folder, write_tokenizer) as stack, gateway_over(stack) as gateway:
        yield stack, gateway


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    yield from _served(tmp_path_factory.mktemp("bytes"), write_byte_level_tokenizer)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    yield from _served(tmp_path_factory.mktemp("pieces"), write_sentencepiece_tokenizer)


@pytest.fixture
def served(request):
    """Byte-level, unless a test's indirect parameter names the other."""
    stack, gateway = request.getfixturevalue(getattr(request, "param", "byte_level"))
    stack.generator.reset()
    yield stack, gateway
    stack.generator.wait_until(running=0)


@pytest.fixture
def stack(served):
    return served[0]


@pytest.fixture
def generator(stack):
    return stack.generator


@pytest.fixture
def gateway(served):
    return served[1]
