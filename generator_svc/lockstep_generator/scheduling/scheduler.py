"""Plans each step within its budgets of tokens, slots and pages, and commits what it computed."""

import math
from itertools import islice

from lockstep.errors import LockstepError
from lockstep_generator.data.request import Token
from lockstep_generator.data.slots import pages_for
from lockstep_generator.scheduling.pages import PagePool
from lockstep_generator.scheduling.prefix_cache import Match, PrefixCache
from lockstep_generator.scheduling.sequence import Chunk, Sequence, Update

# A cached prompt takes none of the step's budget, but finding and seating it takes time.
_MATCHED_TOKENS_A_STEP = 2**16


class Scheduler:
    """First come, first served. When pages run out, the newest sequence gives up its own."""

    def __init__(self, pages: int, slots: int, step_tokens: int, prefix_cache: bool) -> None:
        self.pool = PagePool(pages)
        # Both are ordered sets, oldest first.
        self.running: dict[Sequence, None] = {}
        self.waiting: dict[Sequence, None] = {}
        self.preemptions = 0
        self._cache = PrefixCache(self.pool, prefix_cache)
        self._free_slots = list(reversed(range(slots)))
        self._step_tokens = step_tokens
        self._budget = 0  # What is left of this step's tokens.
        self._cached_scores: dict[Sequence, list[Token]] = {}  # Until the step is committed.

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, wherever it is, if anywhere."""
        self.waiting.pop(sequence, None)
        self._cached_scores.pop(sequence, None)
        if sequence in self.running:
            del self.running[sequence]
            self.pool.release(sequence.pages)
            self._free_slots.append(sequence.slot)
            sequence.pages = []

    def plan(self) -> list[Chunk]:
        """The known tokens to compute next. Only the newest sequence can be short of budget."""
        self._budget = self._step_tokens
        chunks = [
            self._chunk(sequence)
            for sequence in list(self.running)
            if sequence in self.running and self._make_room(sequence)
        ]
        return chunks + self._admit(chunks)

    @property
    def planned_rows(self) -> int:
        return self._step_tokens - self._budget

    def has_room_for_guess(self, chunk: Chunk) -> bool:
        """A guess takes only what known tokens have left of the step's tokens and pages."""
        sequence, length = chunk.sequence, chunk.end + chunk.guesses + 1
        return (
            self._budget > 0
            and length < sequence.max_length  # The last token is sampled anyway.
            and pages_for(length) <= len(sequence.pages) + self.pool.available
        )

    def add_guess(self, chunk: Chunk) -> bool:
        """Lengthen a chunk by one guess, and say whether that took a new page."""
        pages = len(chunk.sequence.pages)
        self._budget -= 1
        chunk.guesses += 1
        self._grow(chunk.sequence, chunk.end + chunk.guesses)
        return len(chunk.sequence.pages) > pages

    def commit(self, chunk: Chunk, scores: list[Token], samples: list[Token]) -> Update:
        """Take a chunk's results. A sample counts only if each guess before it was kept."""
        sequence = chunk.sequence
        update = Update(sequence, self._cached_scores.pop(sequence, []) + scores)
        for token in samples:
            update.tokens.append(token)
            sequence.ids.append(token.id)
            if not token.drafted or sequence.finish_reason:
                break
        try:
            if any(math.isnan(token.logprob) for token in scores + update.tokens):
                raise LockstepError("The model's logits are not finite.")
            if sequence.grammar and samples and not sequence.finish_reason:
                sequence.grammar.advance([token.id for token in update.tokens])
        except LockstepError as error:
            self.remove(sequence)
            return Update(sequence, error=error)

        sequence.scored += len(scores)
        # Guesses past the sequence's end had nothing to be checked against.
        checked = len(update.tokens) if sequence.finish_reason else chunk.guesses
        sequence.guesses += min(chunk.guesses, checked)
        sequence.kept_guesses += sum(token.drafted for token in update.tokens)
        sequence.computed = len(sequence.ids) - 1 if samples else chunk.end
        sequence.drafted = min(sequence.drafted, sequence.computed)
        self._cache.publish(sequence, chunk.start, scores)

        if sequence.finish_reason and (samples or chunk.end == len(sequence.ids)):
            update.finish_reason = sequence.finish_reason
            self.remove(sequence)
        else:
            needed = pages_for(len(sequence.ids))  # The rest held guesses that were not kept.
            self.pool.release(sequence.pages[needed:])
            del sequence.pages[needed:]
        return update

    def _chunk(self, sequence: Sequence, just_admitted: bool = False) -> Chunk:
        count = min(len(sequence.ids) - sequence.computed, self._budget)
        self._budget -= count
        return Chunk(sequence, sequence.computed, sequence.computed + count, just_admitted)

    def _grow(self, sequence: Sequence, length: int) -> bool:
        missing = pages_for(length) - len(sequence.pages)
        if missing > self.pool.available:
            return False
        sequence.pages += [self.pool.take() for _ in range(missing)]
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        """Find pages for a running sequence; false if it had to give up its own."""
        while sequence in self.running and not self._grow(sequence, len(sequence.ids)):
            newest = next(reversed(self.running))
            self.remove(newest)
            self.waiting = {newest: None} | self.waiting
            self.preemptions += 1
        return sequence in self.running

    def _admit(self, planned: list[Chunk]) -> list[Chunk]:
        if not self.waiting:
            return []
        chunks, matched = [], 0
        coming = {key for chunk in planned for key in self._cache.coming(chunk)}
        for sequence in list(islice(self.waiting, len(self._free_slots))):
            if self._budget == 0 or matched > _MATCHED_TOKENS_A_STEP:
                break
            matched += len(sequence.ids)
            match = self._cache.match(sequence)
            if self._cache.next_needed(sequence, match) in coming:
                continue  # This step computes its prefix for another, so it waits for the next.
            if not self._slot(sequence, match):
                break
            chunks.append(self._chunk(sequence, just_admitted=True))
            coming |= self._cache.coming(chunks[-1])
        return chunks

    def _slot(self, sequence: Sequence, match: Match) -> bool:
        """Start a sequence, if there are pages for all of its known tokens."""
        held = sum(page.holders > 0 for page in match.pages)
        if pages_for(len(sequence.ids)) - held > self.pool.available:
            return False
        for page in match.pages:
            self.pool.hold(page)
        sequence.pages = list(match.pages)
        self._grow(sequence, len(sequence.ids))
        self._cached_scores[sequence] = self._cache.scores(sequence, match)
        sequence.slot = self._free_slots.pop()
        sequence.scored, sequence.computed, sequence.drafted = match.scored, match.computed, 0
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(match.computed, sequence.prompt_length)
        del self.waiting[sequence]
        self.running[sequence] = None
        return True
