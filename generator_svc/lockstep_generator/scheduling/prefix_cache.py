"""Lets sequences reuse the pages, and the scores, of a prefix that was computed before.

A shared page may be computed again, as when its last logits are needed. That takes no copy, since
the same tokens always give the same bits.
"""

from dataclasses import dataclass

from lockstep_generator.data.scores import Scores
from lockstep_generator.data.slots import PAGE_SIZE
from lockstep_generator.scheduling.pages import Page, PagePool
from lockstep_generator.scheduling.retention import Retention
from lockstep_generator.scheduling.sequence import Sequence


@dataclass(frozen=True)
class Match:
    pages: list[Page]
    next_to_score: int  # The first prompt token that has no score yet, here or in the sequence.
    cached: int  # How many positions the pages spare it.
    computed: int  # Where computing starts. Sliding and recurrent layers may put that earlier.


class PrefixCache:
    def __init__(self, pool: PagePool, enabled: bool, retention: Retention) -> None:
        self._pool, self._enabled, self._retention = pool, enabled, retention

    def match(self, sequence: Sequence) -> Match:
        pages: list[Page] = []
        for index in self._full_pages(0, len(sequence.ids)):
            if (page := self._pool.find(sequence.key(index))) is None:
                break
            pages.append(page)
        scored, prompt_length = sequence.next_to_score, sequence.prompt_length
        for page in pages[scored // PAGE_SIZE :]:
            if not _has_scores(page, sequence):
                break
            scored = min(scored - scored % PAGE_SIZE + PAGE_SIZE, prompt_length)
        # A token is scored, or chosen, from the logits of the position before it.
        first_needed = scored if scored < prompt_length else len(sequence.ids)
        cached = min(len(pages) * PAGE_SIZE, first_needed - 1)
        return Match(pages, scored, cached, self._retention.resume_at(sequence, pages, cached))

    def take_scores(self, sequence: Sequence, match: Match) -> None:
        """Give a sequence the scores that its match holds. They are shared, not copied."""
        while sequence.next_to_score < match.next_to_score:
            index, offset = divmod(sequence.next_to_score, PAGE_SIZE)
            scores = match.pages[index].scores
            assert scores is not None
            # Counted from the page's end, as the first page has no score for its first token.
            scores = scores[offset - PAGE_SIZE :][: match.next_to_score - sequence.next_to_score]
            sequence.unsent_scores.append(scores.as_asked(sequence.request))
            sequence.next_to_score += len(scores)
            sequence.uncached_scores = []

    def in_progress(self, sequence: Sequence, computed: int) -> list[bytes]:
        """The keys of the pages that a sequence which has come this far will publish next."""
        end = min(computed + 1 + PAGE_SIZE, len(sequence.ids))
        keys = [sequence.key(index) for index in self._full_pages(computed, end)]
        return keys + self._retention.promised(sequence)

    def next_needed(self, sequence: Sequence, match: Match) -> int | None:
        """The index of the first full page that a match leaves the sequence to compute."""
        if (awaited := self._retention.awaited(match.computed, match.cached)) is not None:
            return awaited
        missing = self._full_pages(match.cached + 1, len(sequence.ids))
        return missing[0] if missing else None

    def next_missing(self, sequence: Sequence, first: int) -> int | None:
        """The index of its first full page, from that one on, that is not cached."""
        pages = self._full_pages(first * PAGE_SIZE, len(sequence.ids))
        return next((it for it in pages if not self._pool.find(sequence.key(it))), None)

    def keep_scores(self, sequence: Sequence, scores: Scores) -> None:
        """Hold a sequence's newest scores, which `publish` will put with their pages."""
        if self._enabled:
            sequence.uncached_scores.append(scores)

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Offer the pages that became full as the computed length went from start to end."""
        filled = self._full_pages(start, end)
        pages = [self._pool.publish(sequence.pages[at], sequence.key(at)) for at in filled]
        if not sequence.uncached_scores:
            return
        scores = Scores.join(sequence.uncached_scores)
        origin = sequence.next_to_score - len(scores)  # The position of the first of them.
        for index, page in zip(filled, pages, strict=True):
            first, last = max(1, index * PAGE_SIZE) - origin, (index + 1) * PAGE_SIZE - origin
            if first >= 0 and last <= len(scores) and not _has_scores(page, sequence):
                page.scores = Scores.join([scores[first:last]])
                page.scored_at = sequence.request.prompt_logprobs_temperature
        rest = scores[max(0, filled.stop * PAGE_SIZE - origin) :]
        sequence.uncached_scores = [rest] if len(rest) else []

    def _full_pages(self, start: int, end: int) -> range:
        return range(start // PAGE_SIZE, end // PAGE_SIZE) if self._enabled else range(0)


def _has_scores(page: Page, sequence: Sequence) -> bool:
    """At the sequence's temperature, and with all that it wants."""
    request = sequence.request
    return (
        page.scores is not None
        and page.scored_at == request.prompt_logprobs_temperature
        and page.scores.alternatives >= (request.prompt_logprobs or 0)
        and (page.scores.experts is not None or not request.return_routed_experts)
    )
