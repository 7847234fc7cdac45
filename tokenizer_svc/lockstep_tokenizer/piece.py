"""A token's place in the text."""

from collections.abc import Sequence
from typing import NamedTuple


class Piece(NamedTuple):
    id: int
    #: Its slice of the text, or its `bytes:` spelling.
    spelling: str
    #: In code points of prompt + completion.
    offset: int
    top_ids: Sequence[int]
