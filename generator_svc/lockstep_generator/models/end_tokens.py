"""Which tokens end an answer: those of the generation config, and the tokenizer's own."""

from pathlib import Path
from typing import Any

from lockstep_generator.models.files import read_optional_json


def end_token_ids(folder: Path, config_ids: Any, vocab_size: int) -> tuple[int, ...]:
    """`config_ids` is config.json's `eos_token_id`, which generation_config.json overrides.

    A chat fine-tune often changes only its tokenizer's end token, and ends its turns with that.
    """
    stated = read_optional_json(folder / "generation_config.json").get("eos_token_id")
    stated = config_ids if stated is None else stated
    ends = {stated} if isinstance(stated, int) else set(stated or ())
    if (own := _tokenizers_end_id(folder)) is not None:
        ends.add(own)
    return tuple(sorted(end for end in ends if 0 <= end < vocab_size))


def _tokenizers_end_id(folder: Path) -> int | None:
    settings = read_optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # In older folders, transformers prefers this file.
        settings |= read_optional_json(folder / "special_tokens_map.json")
    token = settings.get("eos_token")
    if isinstance(token, dict):
        token = token.get("content")
    if token is None:
        return None
    tokenizer = read_optional_json(folder / "tokenizer.json")
    vocabulary = tokenizer.get("model", {}).get("vocab", {})
    if isinstance(vocabulary, list):  # Unigram's, of [token, score].
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    added = {it["content"]: it["id"] for it in tokenizer.get("added_tokens") or ()}
    found: int | None = added.get(token, vocabulary.get(token))
    return found
