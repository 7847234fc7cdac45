"""Tokens with their logprobs, in one array: a tenth of the memory that `Token` objects take."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Self

import numpy as np

from lockstep_generator.data.request import Request, Token
from lockstep_generator.data.slots import Array

_ID, _LOGPROB, _RANK, _ALTERNATIVES = range(4)


@dataclass(frozen=True, slots=True, eq=False)
class Scores:
    # int32 [tokens, 3 + 2 × alternatives]: the id, the logprob's bits and the rank, then an id and
    # a logprob's bits for each alternative, best first.
    words: Array
    experts: Array | None = None  # [tokens, layers, chosen]: of the row that scored each token

    @classmethod
    def of(
        cls,
        ids: Array,
        logprobs: Array,
        ranks: Array,
        top_ids: Array,
        top_logprobs: Array,
        experts: Array | None = None,
    ) -> Self:
        """The logprobs are float32, or their bits."""
        words = np.empty((len(ids), _ALTERNATIVES + 2 * top_ids.shape[1]), np.int32)
        words[:, _ID], words[:, _LOGPROB], words[:, _RANK] = ids, logprobs.view(np.int32), ranks
        if top_ids.size:
            words[:, _ALTERNATIVES::2] = top_ids
            words[:, _ALTERNATIVES + 1 :: 2] = top_logprobs.view(np.int32)
        return cls(words, experts)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """A copy, which keeps none of the parts' arrays alive."""
        experts = [part.experts for part in parts if part.experts is not None]
        words = np.concatenate([part.words for part in parts])
        return cls(words, np.concatenate(experts) if experts else None)

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, rows: slice | Array) -> Self:
        return type(self)(self.words[rows], None if self.experts is None else self.experts[rows])

    @property
    def ids(self) -> Array:
        return self.words[:, _ID]

    @property
    def logprobs(self) -> Array:
        return self.words[:, _LOGPROB].view(np.float32)

    @property
    def alternatives(self) -> int:
        return int(self.words.shape[1] - _ALTERNATIVES) // 2

    def as_asked(self, request: Request) -> Self:
        """With only what that request wants of its prompt."""
        words = self.words[:, : _ALTERNATIVES + 2 * (request.prompt_logprobs or 0)]
        return type(self)(words, self.experts if request.return_routed_experts else None)

    def tokens(
        self, alternatives: Iterable[int] | None = None, drafted: Iterable[bool] | None = None
    ) -> list[Token]:
        """Each with as many alternatives as given for it, or with all."""
        columns = (
            *(column.tolist() for column in (self.ids, self.logprobs, self.words[:, _RANK])),
            self.words[:, _ALTERNATIVES::2].tolist(),
            self.words[:, _ALTERNATIVES + 1 :: 2].view(np.float32).tolist(),
            alternatives or repeat(None),
            drafted or repeat(False),
            repeat(None) if self.experts is None else self.experts.tolist(),
        )
        return [
            Token(
                token, logprob, rank, top_ids[:count], top_logprobs[:count], guessed, False, routed
            )
            for token, logprob, rank, top_ids, top_logprobs, count, guessed, routed in zip(
                *columns, strict=False
            )
        ]
