"""Lets sequences reuse the pages, and the scores, of a prefix that was computed before.

A shared page may be computed again, as when its last logits are needed. That takes no copy, since
the same tokens always give the same bits.
"""

from dataclasses import dataclass

from lockstep_generator.data.request import Token
from lockstep_generator.data.slots import PAGE_SIZE
from lockstep_generator.scheduling.pages import Page, PagePool
from lockstep_generator.scheduling.sequence import Chunk, Sequence


@dataclass(frozen=True)
class Match:
    pages: list[Page]
    scored: int  # The first prompt token whose score the sequence neither has nor finds here.
    computed: int  # Where computing starts.


def _full_pages(start: int, end: int) -> range:
    """The pages that become full as the computed length goes from start to end."""
    return range(start // PAGE_SIZE, end // PAGE_SIZE)


class PrefixCache:
    def __init__(self, pool: PagePool, enabled: bool) -> None:
        self._pool = pool
        self._enabled = enabled

    def match(self, sequence: Sequence) -> Match:
        pages: list[Page] = []
        for index in _full_pages(0, len(sequence.ids)) if self._enabled else ():
            if (page := self._pool.find(sequence.key(index))) is None:
                break
            pages.append(page)
        scored, prompt_length = sequence.scored, sequence.prompt_length
        for page in pages[scored // PAGE_SIZE :]:
            if page.alternatives < (sequence.request.prompt_logprobs or 0):
                break
            scored = min(scored - scored % PAGE_SIZE + PAGE_SIZE, prompt_length)
        # A token is scored, or chosen, from the logits of the position before it.
        first_needed = scored if scored < prompt_length else len(sequence.ids)
        return Match(pages, scored, min(len(pages) * PAGE_SIZE, first_needed - 1))

    def scores(self, sequence: Sequence, match: Match) -> list[Token]:
        """The scores that a match gives a sequence."""
        count = sequence.request.prompt_logprobs or 0
        # Counted from a page's end, as the first page has no score for its first token.
        return [
            match.pages[at // PAGE_SIZE].scores[at % PAGE_SIZE - PAGE_SIZE].with_alternatives(count)
            for at in range(sequence.scored, match.scored)
        ]

    def coming(self, chunk: Chunk) -> set[bytes]:
        """The keys of the pages that this chunk will publish."""
        filled = _full_pages(chunk.start, chunk.end) if self._enabled else ()
        return {chunk.sequence.key(index) for index in filled}

    def next_needed(self, sequence: Sequence, match: Match) -> bytes | None:
        """The key of the first full page that a match leaves the sequence to compute."""
        index = (match.computed + 1) // PAGE_SIZE
        return sequence.key(index) if index < len(sequence.ids) // PAGE_SIZE else None

    def publish(self, sequence: Sequence, start: int, scores: list[Token]) -> None:
        """Offer the pages filled since `start`. `scores` are the sequence's newest."""
        if not self._enabled:
            return
        unfiled = sequence.unfiled_scores
        unfiled.update(enumerate(scores, sequence.scored - len(scores)))
        for index in _full_pages(start, sequence.computed):
            page = self._pool.publish(sequence.pages[index], sequence.key(index))
            if unfiled:
                positions = range(max(1, index * PAGE_SIZE), (index + 1) * PAGE_SIZE)
                own = tuple(unfiled.pop(at) for at in positions if at in unfiled)
                count = sequence.request.prompt_logprobs or 0
                if len(own) == len(positions) and count > page.alternatives:
                    page.scores, page.alternatives = own, count
