"""A request on its way through the engine.

There is no prefill or decode phase: computed tokens catch up with known tokens, and each time they
do, at least one more becomes known.
"""

from dataclasses import dataclass, field

from lockstep.errors import LockstepError
from lockstep_generator.data.limits import Limits
from lockstep_generator.data.request import FinishReason, Request, Token
from lockstep_generator.data.slots import PAGE_SIZE
from lockstep_generator.grammars.grammar import Grammar
from lockstep_generator.scheduling.pages import Page, page_key, root_key


class Sequence:
    def __init__(self, request: Request, limits: Limits, grammar: Grammar | None = None) -> None:
        self.request, self.grammar = request, grammar
        self.ids = [*request.prompt_ids, *request.resumed_ids]
        self.prompt_length = len(request.prompt_ids)
        self.max_length = self.prompt_length + limits.max_tokens(request)
        self.stop_ids = limits.stop_ids(request)
        # The next prompt token to score.
        self.scored = 1 + request.resumed_prompt_rows
        if request.prompt_logprobs is None:
            self.scored = self.prompt_length
        self.unfiled_scores: dict[int, Token] = {}  # By position, until their page is full.
        self.cached_tokens: int | None = None
        self.guesses = self.kept_guesses = 0
        self._keys = [root_key(request.cache_salt)]

        # While it runs:
        self.slot = -1
        self.pages: list[Page] = []
        self.computed = 0  # Positions whose keys and values the target has.
        self.drafted = 0  # The same for the draft.

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why no token will follow those known, if none will."""
        if len(self.ids) > self.prompt_length and self.ids[-1] in self.stop_ids:
            ended = self.stop_ids[self.ids[-1]]
            return FinishReason.END_TOKEN if ended else FinishReason.STOP_TOKEN
        return FinishReason.LENGTH if len(self.ids) >= self.max_length else None

    def key(self, page: int) -> bytes:
        """The key of a page that known tokens fill."""
        for start in range((len(self._keys) - 1) * PAGE_SIZE, (page + 1) * PAGE_SIZE, PAGE_SIZE):
            self._keys.append(page_key(self._keys[-1], self.ids[start : start + PAGE_SIZE]))
        return self._keys[page + 1]


@dataclass(slots=True)
class Chunk:
    """A sequence's part in a step: the known positions from start to end, then any guesses."""

    sequence: Sequence
    start: int
    end: int
    just_admitted: bool = False
    guesses: int = 0

    @property
    def rows(self) -> range:
        return range(self.start, self.end + self.guesses)

    @property
    def scoring_rows(self) -> range:
        """The positions whose logits score a prompt token."""
        sequence = self.sequence
        return range(sequence.scored - 1, min(self.end, sequence.prompt_length - 1))

    @property
    def sampling_rows(self) -> range:
        """The positions whose logits choose a token."""
        if self.end < len(self.sequence.ids) or self.sequence.finish_reason:
            return range(0)
        return range(self.end - 1, self.end + self.guesses)


@dataclass(slots=True)
class Update:
    """What a step adds to a sequence."""

    sequence: Sequence
    prompt_tokens: list[Token] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: LockstepError | None = None
