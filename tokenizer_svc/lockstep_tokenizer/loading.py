"""A model's tokenizer files into the parts that the service works with."""

import codecs
import hashlib
import json
import os.path
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from lockstep._service import hub
from lockstep._service.gguf.model import GgufModel
from lockstep._service.gguf.tokenizer import build_tokenizer
from lockstep._service.gguf.vocabulary import GgufVocabulary
from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_tokenizer.chat import FIXED_NOW, ChatTemplate, ChatTemplates
from lockstep_tokenizer.encoder import Encoder
from lockstep_tokenizer.special_text import SpecialText
from lockstep_tokenizer.vocabulary import Vocabulary

# Raise it with any change to the prompts, grammars or text that this service makes.
TEXT_VERSION = 2


@dataclass(frozen=True)
class LoadedTokenizer:
    vocabulary: Vocabulary
    encoder: Encoder
    templates: ChatTemplates | None
    #: The default template's.
    template_source: str | None
    special_tokens: dict[str, str]
    class_name: str
    vocabulary_hash: str
    fingerprint: str


class _Stored(NamedTuple):
    tokenizer: Tokenizer
    chat_template: str | dict[str, str] | None
    special_tokens: dict[str, str]
    class_name: str
    vocabulary_hash: str


def load_tokenizer(settings: Settings) -> LoadedTokenizer:
    file = hub.fetch_gguf(settings.model, settings.revision)
    stored = _from_gguf(file) if file else _from_folder(settings)
    tokenizer, roles = stored.tokenizer, stored.special_tokens

    sources = _template_sources(settings.chat_template, stored.chat_template)
    flags = [settings.trust_message_tokens, settings.tool_format]
    named = sources if "tool_use" in sources else sources.get("default")

    vocabulary = Vocabulary(tokenizer)
    templates = None
    if sources:
        special_text = SpecialText(data.decode() for data in vocabulary.data_of(vocabulary.special))
        added = {it.content: at for at, it in tokenizer.get_added_tokens_decoder().items()}
        compiled = {
            name: ChatTemplate(source, roles, special_text, added, settings, name == "tool_use")
            for name, source in sources.items()
        }
        templates = ChatTemplates(**compiled)
        flags += [name for it in compiled.values() if (name := it.dialect.fingerprinted)]
    decisive = json.dumps([named, roles, *flags, FIXED_NOW, TEXT_VERSION], sort_keys=True)
    fingerprint = hashlib.sha256((tokenizer.to_str() + decisive).encode()).hexdigest()[:16]
    return LoadedTokenizer(
        vocabulary=vocabulary,
        encoder=Encoder(tokenizer, vocabulary),
        templates=templates,
        template_source=sources.get("default"),
        special_tokens=roles,
        class_name=stored.class_name,
        vocabulary_hash=stored.vocabulary_hash,
        fingerprint=fingerprint,
    )


def _from_gguf(file: Path) -> _Stored:
    vocabulary = GgufVocabulary(GgufModel(file))
    return _Stored(
        tokenizer=build_tokenizer(vocabulary),
        chat_template=vocabulary.chat_templates(),
        special_tokens=vocabulary.special_tokens(),
        class_name="GGUF",
        vocabulary_hash=hub.hash_of_ids(vocabulary.ids),
    )


def _from_folder(settings: Settings) -> _Stored:
    folder = hub.fetch(settings.model, settings.revision)
    vocabulary_hash = hub.vocabulary_hash(folder)
    if not vocabulary_hash:
        hint = hub.adapter_hint(settings.model, folder) or hub.gguf_hint(settings.model, folder)
        raise StartupError(f"The model {settings.model!r} has no tokenizer.json.{hint}")
    # Not `Tokenizer.from_file`: transformers amends some tokenizers as it loads them, and clients
    # that send ids have made them with transformers.
    try:
        with _without_boms(folder) as readable:
            loaded: Any = AutoTokenizer.from_pretrained(
                readable, local_files_only=True, trust_remote_code=False
            )
        tokenizer = loaded.backend_tokenizer
    except Exception as error:  # A wrong file fails in whatever way its reader does.
        raise StartupError(
            f"The tokenizer of {settings.model!r} cannot be loaded ({hub.first_line(error)})."
        ) from error
    roles = {role: it for role, it in loaded.special_tokens_map.items() if isinstance(it, str)}
    return _Stored(tokenizer, loaded.chat_template, roles, type(loaded).__name__, vocabulary_hash)


@contextmanager
def _without_boms(folder: Path) -> Iterator[Path]:
    """transformers refuses a JSON file with a BOM, and writes a template's into every prompt.

    It reads only from a folder, so it is given a copy of the small files where one has a BOM.
    """
    paths = [path for pattern in hub.DESCRIPTION_FILES for path in folder.glob(pattern)]
    files = {path.relative_to(folder): path.read_bytes() for path in paths if path.is_file()}
    if not any(data.startswith(codecs.BOM_UTF8) for data in files.values()):
        yield folder
        return
    with TemporaryDirectory() as copy:
        for name, data in files.items():
            Path(copy, name).parent.mkdir(exist_ok=True)
            Path(copy, name).write_bytes(data.removeprefix(codecs.BOM_UTF8))
        yield Path(copy)


def _template_sources(given: str | None, own: str | dict[str, str] | None) -> dict[str, str]:
    """By name, the templates that `apply_chat_template` picks from."""
    if given is not None:
        return {"default": _given_template(given)}
    if isinstance(own, dict):
        return {name: own[name] for name in ("default", "tool_use") if name in own}
    return {} if own is None else {"default": own}


def _given_template(given: str) -> str:
    # Unlike pathlib, this takes a template's text, too long for a file name, as no file.
    if not os.path.isfile(given) and ("{{" in given or "{%" in given):  # noqa: PTH113
        return given.removeprefix("\ufeff")  # As `"$(cat FILE)"` passes it.
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(
            f"--chat-template is neither Jinja nor a readable file ({hub.first_line(error)})."
        ) from error
