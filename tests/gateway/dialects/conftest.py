import pytest

from tests.support.scripted import END_TOKEN
from tests.support.scripted_gateway import gateway_over
from tests.support.scripted_stack import scripted_stack
from tests.support.tool_models import write_tool_tokenizer


def _write_tokenizer(folder):
    """Its template shows every key of every message, in order, so equal ids mean equal chats."""
    size = write_tool_tokenizer("hermes", folder)
    template = folder / "chat_template.jinja"
    shown = (
        "{{ enable_thinking }}{% for m in messages %}{{ dict(m, content='') | tojson }}{% endfor %}"
    )
    template.write_text(shown + template.read_text())
    return size


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hermes")
    with scripted_stack(folder, _write_tokenizer) as stack, gateway_over(stack) as gateway:
        yield stack, gateway


@pytest.fixture
def say(gateway, generator):
    def script(text):
        generator.says = [*gateway.reply("/tokenize", prompt=text)["tokens"], END_TOKEN]

    return script
