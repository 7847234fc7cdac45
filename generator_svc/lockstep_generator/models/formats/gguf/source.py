"""All that loading takes from a GGUF model."""

from dataclasses import replace
from pathlib import Path

from lockstep._service.gguf.model import GgufModel
from lockstep._service.gguf.tokenizer import build_tokenizer
from lockstep._service.gguf.vocabulary import GgufVocabulary
from lockstep._service.hub import hash_of_ids
from lockstep_generator.models.formats.gguf.checkpoint import GgufCheckpoint
from lockstep_generator.models.formats.gguf.description import describe


class GgufSource:
    """Making one reads no weights, and refuses a description or tokenizer that is not supported."""

    def __init__(self, name: str, file: Path) -> None:
        self._model = GgufModel(file)
        self.name, self.path = name, self._model.path
        config = describe(self._model)
        vocabulary = GgufVocabulary(self._model)
        self.config = replace(config, end_token_ids=vocabulary.end_ids())
        self.vocabulary_hash = hash_of_ids(vocabulary.ids)
        self._tokenizer_json: str = build_tokenizer(vocabulary).to_str()

    def checkpoint(self, dtype: str) -> GgufCheckpoint:
        return GgufCheckpoint(self.name, self._model, self.config, dtype)

    def tokenizer_json(self) -> str:
        return self._tokenizer_json
