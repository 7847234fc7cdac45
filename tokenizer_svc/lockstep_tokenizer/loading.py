"""A model's tokenizer files into the parts that the service works with."""

import hashlib
import json
import os.path
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from lockstep._service import hub
from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_tokenizer.chat import FIXED_NOW, ChatTemplate
from lockstep_tokenizer.encoder import Encoder
from lockstep_tokenizer.special_text import SpecialText
from lockstep_tokenizer.vocabulary import Vocabulary

# Raise it with any change to the prompts, grammars or text that this service makes.
TEXT_VERSION = 1


@dataclass(frozen=True)
class LoadedTokenizer:
    vocabulary: Vocabulary
    encoder: Encoder
    template: ChatTemplate | None
    template_source: str | None
    special_tokens: dict[str, str]
    class_name: str
    vocabulary_hash: str
    fingerprint: str


def load_tokenizer(settings: Settings) -> LoadedTokenizer:
    folder = hub.fetch(settings.model, settings.revision)
    vocabulary_hash = hub.vocabulary_hash(folder)
    if not vocabulary_hash:
        raise StartupError(f"The model {settings.model!r} has no tokenizer.json.")
    # Not `Tokenizer.from_file`: transformers amends some tokenizers as it loads them, and clients
    # that send ids have made them with transformers.
    try:
        loaded: Any = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        tokenizer = loaded.backend_tokenizer
    except Exception as error:  # A wrong file fails in whatever way its reader does.
        raise StartupError(
            f"The tokenizer of {settings.model!r} cannot be loaded ({hub.first_line(error)})."
        ) from error

    source = _template_source(settings.chat_template, loaded.chat_template)
    roles = {role: it for role, it in loaded.special_tokens_map.items() if isinstance(it, str)}
    flags = [settings.trust_message_tokens, settings.tool_format]
    decisive = json.dumps([source, roles, *flags, FIXED_NOW, TEXT_VERSION], sort_keys=True)
    fingerprint = hashlib.sha256((tokenizer.to_str() + decisive).encode()).hexdigest()[:16]

    vocabulary = Vocabulary(tokenizer)
    template = None
    if source is not None:
        special_text = SpecialText(data.decode() for data in vocabulary.data_of(vocabulary.special))
        added = {it.content: at for at, it in tokenizer.get_added_tokens_decoder().items()}
        template = ChatTemplate(source, roles, special_text, added, settings)
    return LoadedTokenizer(
        vocabulary=vocabulary,
        encoder=Encoder(tokenizer, vocabulary),
        template=template,
        template_source=source,
        special_tokens=roles,
        class_name=type(loaded).__name__,
        vocabulary_hash=vocabulary_hash,
        fingerprint=fingerprint,
    )


def _template_source(given: str | None, own: str | dict[str, str] | None) -> str | None:
    if given is None:
        return own.get("default") if isinstance(own, dict) else own
    # Unlike pathlib, this takes a template's text, too long for a file name, as no file.
    if not os.path.isfile(given) and ("{{" in given or "{%" in given):  # noqa: PTH113
        return given
    try:
        return Path(given).read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(
            f"--chat-template is neither Jinja nor a readable file ({hub.first_line(error)})."
        ) from error
