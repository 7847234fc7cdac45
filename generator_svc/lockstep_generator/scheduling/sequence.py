"""One sample of one prompt, on its way through the engine.

There is no prefill or decode phase: computed tokens catch up with known tokens, and each time they
do, at least one more becomes known.
"""

import enum
import logging
from dataclasses import dataclass, field

from lockstep.errors import LockstepError, MismatchError
from lockstep_generator.data.adapter import Adapter
from lockstep_generator.data.limits import Limits
from lockstep_generator.data.prediction import Prediction
from lockstep_generator.data.request import FinishReason, Request, Token
from lockstep_generator.data.scores import Scores
from lockstep_generator.data.slots import PAGE_SIZE
from lockstep_generator.grammars.grammar import Grammar
from lockstep_generator.scheduling.pages import Page, page_key, root_key

logger = logging.getLogger(__name__)


class State(enum.Enum):
    WAITING = enum.auto()  # It has not run yet.
    RUNNING = enum.auto()
    PREEMPTED = enum.auto()
    FINISHED = enum.auto()  # Or cancelled, or failed.


class Sequence:
    def __init__(
        self,
        request: Request,
        limits: Limits,
        grammar: Grammar | None = None,
        weights: str = "",
        adapter: Adapter | None = None,
    ) -> None:
        """`weights` is the base model's fingerprint."""
        self.request, self.grammar, self.state = request, grammar, State.WAITING
        self.weights, self.adapter = weights, adapter
        self.reported_weights = weights  # The last that its caller has heard of.
        self.ids = [*request.prompt_ids, *request.resumed_ids]
        self.prompt_length = len(request.prompt_ids)
        self.max_length = self.prompt_length + limits.max_tokens(request)
        self.stop_ids = limits.stop_ids(request)
        self.cached_tokens: int | None = None
        self.prediction = Prediction(request.prediction_ids) if request.prediction_ids else None
        self.guesses = self.kept_guesses = 0
        self.error: LockstepError | None = None  # The next commit ends the sequence with it.
        self._keys = [root_key(self.fingerprint, request.cache_salt)]
        self._grammar_length = len(self.ids)  # How many of the ids the grammar has seen.

        self.next_to_score = 1 + request.resumed_prompt_rows  # A position in the prompt.
        if request.prompt_logprobs is None:
            self.next_to_score = self.prompt_length
        self.unsent_scores: list[Scores] = []
        self.uncached_scores: list[Scores] = []  # The newest, until their page is full.

        # While it waits, what held it up when it was last matched against the prefix cache:
        self.awaited_page: int | None = None  # The index of a page that another was computing.
        self.pages_needed = 0  # More than were free.

        self.slot = 0  # This and the pages count only while it is running.
        self.pages: list[Page] = []

    @property
    def fingerprint(self) -> str:
        """Of the weights that compute it now, with its adapter."""
        return self.adapter.fingerprint(self.weights) if self.adapter else self.weights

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

    def scores_to_send(self) -> list[Scores]:
        """Where the weights may change, they wait for the last, so all are of one fingerprint."""
        if self.request.follow_updates and self.next_to_score < self.prompt_length:
            return []
        scores, self.unsent_scores = self.unsent_scores, []
        return scores

    def change_weights(self, weights: str) -> None:
        """Go on from its known ids under other weights, or raise. It must hold no pages."""
        is_scoring = self.unsent_scores or self.next_to_score < self.prompt_length
        if not self.request.follow_updates or (is_scoring and self.request.resumed_prompt_rows):
            raise MismatchError("The weights changed during the request. Send it again.")
        if is_scoring:
            self.next_to_score = 1
        self.unsent_scores, self.uncached_scores, self.awaited_page = [], [], None
        self.weights = weights
        self._keys = [root_key(self.fingerprint, self.request.cache_salt)]

    def aligned_prediction(self) -> Prediction:
        """Its prediction, which it must have, after all known ids."""
        assert self.prediction is not None
        self.prediction.follow(self.ids[self.prompt_length + len(self.prediction.predicted) :])
        return self.prediction

    def advanced_grammar(self) -> Grammar | None:
        """Its grammar after all known ids; None if it has none, or if that has failed.

        This makes a mask, which takes time, so it is put off until the mask is needed.
        """
        if self.grammar and self._grammar_length < len(self.ids):
            unseen, self._grammar_length = self.ids[self._grammar_length :], len(self.ids)
            try:
                self.grammar.advance(unseen)
            except LockstepError as error:
                self.error = error
            except Exception as cause:  # Its masks are now stale, so no retry may use them.
                logger.error("a grammar failed", exc_info=cause)
                self.error = LockstepError("The generator failed.")
        return None if self.error else self.grammar


@dataclass(slots=True)
class Update:
    """What a step adds to a sequence."""

    sequence: Sequence
    scores: list[Scores] = field(default_factory=list)  # Of prompt tokens.
    tokens: list[Token] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: LockstepError | None = None
    fingerprint: str = ""  # Set on the first update that new weights computed.
