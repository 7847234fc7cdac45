"""A prompt's text, and each token's slice of it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise, repeat

from lockstep.errors import InvalidRequestError
from lockstep_tokenizer.characters import Characters
from lockstep_tokenizer.piece import Piece
from lockstep_tokenizer.vocabulary import Vocabulary


class Prompt:
    """Pieces are worked out as they are asked for; most requests ask for none."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        ids: Sequence[int],
        text: str,
        offsets: Iterable[int],
        characters: Characters,
    ) -> None:
        self.text = text
        #: Where the completion carries on. Ids may end inside a character, which `text` omits.
        self.characters = characters
        self._fragments = vocabulary.fragments
        self._spans = zip(ids, pairwise(chain(offsets, [len(text)])), strict=True)

    @classmethod
    def from_text(
        cls, vocabulary: Vocabulary, ids: Sequence[int], text: str, offsets: Sequence[int]
    ) -> "Prompt":
        if (
            len(offsets) != len(ids)
            or any(offsets[:1])
            or any(start > end for start, end in pairwise(chain(offsets, [len(text)])))
        ):
            raise InvalidRequestError(
                "prompt_offsets must have one offset for each id, rising from 0 within the text.",
                "prompt_offsets",
            )
        characters = Characters(len(text), drop_space=vocabulary.has_dummy_space and not text)
        return cls(vocabulary, ids, text, offsets, characters)

    @classmethod
    def from_ids(cls, vocabulary: Vocabulary, ids: Sequence[int], bos: Sequence[int]) -> "Prompt":
        """`bos` is what the tokenizer itself puts before a text."""
        tokens = vocabulary.data_of(ids)
        if list(ids[: len(bos)]) == list(bos):
            tokens[: len(bos)] = [b""] * len(bos)
        characters = Characters(drop_space=vocabulary.has_dummy_space)
        text = characters.push(b"".join(tokens))[1] if any(tokens) else ""
        if tokens and not tokens[-1]:
            # Else this token's offset would depend on whether the completion ends the character.
            text += characters.flush()
        offsets = _offsets(tokens, vocabulary.has_dummy_space, len(text))
        return cls(vocabulary, ids, text, offsets, characters)

    def next_piece(self, token_id: int, top_ids: Sequence[int] = ()) -> Piece:
        expected, (start, end) = next(self._spans, (None, (0, 0)))
        if token_id != expected:
            raise InvalidRequestError(
                "prompt_rows must follow prompt_ids, in order from the first.", "prompt_rows"
            )
        spelling = self._fragments.get(token_id) or self.text[start:end]
        return Piece(token_id, spelling, start, top_ids)


def _offsets(tokens: list[bytes], drop_space: bool, end: int) -> Iterator[int]:
    characters = Characters(drop_space=drop_space)
    waiting = 0
    for data in tokens:
        # A token with no bytes shares the next one's offset, which leaves its slice empty.
        waiting += 1
        if data:
            yield from repeat(characters.push(data)[0], waiting)
            waiting = 0
    yield from repeat(end, waiting)
