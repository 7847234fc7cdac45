import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, processors

from tests.support.tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer
from tests.tokenizer.harness import running


def write_amended_tokenizer(folder):
    """Byte-level with NFC, trimmed spans, and added tokens of every sort past the model's own."""
    write_byte_level_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    tokenizer.add_special_tokens([AddedToken("<|tool|>", lstrip=True, rstrip=True), "<|tool|>>"])
    tokenizer.add_tokens(["<think>", "café au"])
    tokenizer.save(str(folder / "tokenizer.json"))


def built(write):
    @pytest.fixture(scope="session")
    def fixture(tmp_path_factory):
        folder = tmp_path_factory.mktemp("tokenizer")
        write(folder)
        with running(folder) as harness:
            yield harness

    return fixture


def downloaded(name):
    @pytest.fixture(scope="session")
    def fixture():
        with running(name, chat_template=None if "Instruct" in name else PLAIN) as harness:
            yield harness

    return fixture


PLAIN = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"

byte_level = built(write_byte_level_tokenizer)
sentencepiece = built(write_sentencepiece_tokenizer)
amended = built(write_amended_tokenizer)
smollm = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
gpt2 = downloaded("openai-community/gpt2")
xlmr = downloaded("FacebookAI/xlm-roberta-base")


@pytest.fixture(
    scope="session", params=["byte_level", "sentencepiece", "amended", "smollm", "gpt2", "xlmr"]
)
def each(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def reference(each):
    from transformers import AutoTokenizer

    from lockstep._service.hub import fetch

    return AutoTokenizer.from_pretrained(fetch(str(each.model), None))
