"""Small tokenizers of the two kinds that language models use, the same on every run."""

import json
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

# Each becomes one token, and so does each of its prefixes.
WORDS = [" Carol", " has", " the", " and", " is", " of", " to", " world", "Hello", "user", "def"]
WORDS += ["assistant", "system", "  "]
# Byte-level tokens only. Their prefixes end inside a character, and some start inside one.
BYTE_WORDS = [" é".encode(), "’".encode(), "😀".encode(), "日本".encode(), b"\x80 ", b"\n\n"]

CHATML_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
BOS_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role + ': ' + message.content + eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:' }}{% endif %}"
)


def write_byte_level_tokenizer(folder) -> int:
    """Like SmolLM2's: <|endoftext|>=0, <|im_start|>=1, <|im_end|>=2 (EOS), byte b is 3 + b."""
    visible = [byte for byte in range(256) if chr(byte) in pre_tokenizers.ByteLevel.alphabet()]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    words = [word.encode() for word in WORDS] + BYTE_WORDS
    words = ["".join(letters[byte] for byte in word) for word in words]

    tokenizer = Tokenizer(_bpe(special + letters, words))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return _save(tokenizer, folder, eos_token="<|im_end|>", chat_template=CHATML_TEMPLATE)


def write_sentencepiece_tokenizer(folder) -> int:
    """Like Llama 2's: <unk>=0, <s>=1 (added as BOS), </s>=2 (EOS), byte b falls back to 3 + b."""
    special = ["<unk>", "<s>", "</s>"]
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    letters = ["▁", *string.ascii_letters, *string.digits, *string.punctuation, "é"]
    words = [word.replace(" ", "▁") for word in WORDS]

    tokenizer = Tokenizer(_bpe(special + fallback + letters, words, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s> $B", special_tokens=[("<s>", 1)]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    tokenizer.add_special_tokens(special)
    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return _save(tokenizer, folder, chat_template=BOS_TEMPLATE, **roles)


def _bpe(first_tokens, words, **options):
    merges = [(word[:end], word[end]) for word in words for end in range(1, len(word))]
    merges = list(dict.fromkeys(merges))
    names = dict.fromkeys(first_tokens + [left + right for left, right in merges])
    return models.BPE({name: index for index, name in enumerate(names)}, merges, **options)


def _save(tokenizer, folder, **config):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer.get_vocab_size()
