"""`--speculate auto`: make a guess when the time it should save exceeds the time it takes.

A guess saves one token's time if it and all before it are kept. It takes one more row in the
target's pass and, from the draft, its share of a draft pass. Every term is measured as we go.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from lockstep_generator.scheduling.sequence import Sequence, Update
from lockstep_generator.speculation.estimates import Odds, PassCost
from lockstep_generator.speculation.policy import Policy
from lockstep_generator.speculation.run import Guess, Run

# Evidence fades each step, even while the draft rests, so a draft that did badly is tried again.
_FADE_OVERALL, _FADE_SEQUENCE = 0.997, 0.97
_DRAFT_PRIOR = 0.7
_SHORTEST_HORIZON = 64  # Tokens that a sequence is expected to go on for, at least.


@dataclass
class _Record:
    """How guesses fared: the draft's in all and by its lead, and lookup's by match length."""

    draft: Odds = field(default_factory=Odds)
    by_lead: defaultdict[int, Odds] = field(default_factory=lambda: defaultdict(Odds))
    by_match: defaultdict[int, Odds] = field(default_factory=lambda: defaultdict(Odds))

    def fade(self, factor: float) -> None:
        for odds in (self.draft, *self.by_lead.values(), *self.by_match.values()):
            odds.fade(factor)


def _lead_class(lead: float) -> int:
    return int(3 * math.log2(1 + lead)) if lead < 7 else 9  # NaN lands in the last too.


def _match_class(length: int) -> int:
    return int(2 * math.log2(length))


class AdaptiveDepth(Policy):
    def __init__(self, target_cost: PassCost, draft_cost: PassCost | None) -> None:
        self._target = target_cost
        self._draft = draft_cost or target_cost  # Unused with no draft.
        self._overall = _Record()
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()
        # Recent steps' tokens and time, each against what plain decoding would have had.
        self._yield = self._effort = 1.0
        self._token_seconds = self._plain_token_seconds = self._draft_share = 0.0
        self._draft_backlog = 0.0  # The draft's work that a GPU still has to do in this step.

    def begin(self, runs: list[Run]) -> None:
        for run in runs:
            if run.chunk.sequence not in self._records:
                self._records[run.chunk.sequence] = _Record()
        self._plain_token_seconds = self._target(len(runs)) / max(1, len(runs))
        self._token_seconds = self._plain_token_seconds * min(1.0, self._effort / self._yield)
        self._draft_share = self._draft(len(runs)) / max(1, len(runs))
        self._draft_backlog = 0.0

    def rate_lookup(self, run: Run, match_length: int, rows: int, behind: int | None) -> float:
        kind = _match_class(match_length)
        overall = self._overall.by_match[kind].chance(match_length / (match_length + 4), 4)
        chance = self._records[run.chunk.sequence].by_match[kind].chance(overall, 4)
        gain = self._gain(run, chance, rows)
        rival = 0.0
        if behind is not None and self._worth_catching_up(run, behind):
            # The draft reads the same earlier text, so it tends to be right where either would be.
            either = 1 - (1 - chance) * (1 - self._draft_chance(run))
            rival = max(0.0, self._gain(run, either, rows) - self._draft_share)
        return chance if gain > rival else 0.0

    def rate_forced(self, run: Run, rows: int) -> float:
        return float(self._gain(run, 1.0, rows) > 0)

    def wants_draft(self, behind: dict[Run, int], rows: int) -> list[Run]:
        gains: dict[Run, float] = {}
        for run in sorted(behind, key=lambda run: -run.chance * self._draft_chance(run)):
            gain = self._gain(run, self._draft_chance(run), rows + len(gains))
            pays = gain > self._draft.of_next_row(len(gains) + 1)
            if pays and self._worth_catching_up(run, behind[run]):
                gains[run] = gain
        return list(gains) if gains and sum(gains.values()) > self._draft(len(gains)) else []

    def rate_drafted(self, run: Run, guess: Guess, rows: int) -> float:
        chance = self._draft_chance(run)
        if guess.lead is not None:
            # The prior has the draft's share of misses fall off with its lead.
            prior = chance ** (4 * math.exp(-guess.lead / 1.2) + 0.1) if guess.lead >= 0 else 0.0
            chance = self._overall.by_lead[_lead_class(guess.lead)].chance(prior, 8)
        return chance if self._gain(run, chance, rows) > 0 else 0.0

    def timed_draft(self, rows: int, seconds: float, waited: bool) -> None:
        if waited:
            self._draft.record(rows, seconds)
        else:
            self._draft_backlog += max(0.0, self._draft(rows) - seconds)

    def learn(self, outcomes: dict[Run, Update], rows: int, seconds: float) -> None:
        self._target.record(rows, seconds - self._draft_backlog)
        if not outcomes:
            return
        self._overall.fade(_FADE_OVERALL)
        for run, update in outcomes.items():
            record = self._records[run.chunk.sequence]
            record.fade(_FADE_SEQUENCE)
            for each in (record, self._overall):
                _note(each, run, update)

        # Modelled, not timed, so that prompts computed in the same step do not count.
        plain, runs = self._target(len(outcomes)), list(outcomes)
        spent = self._target(sum(1 + run.chunk.guesses for run in runs))
        drafts = [sum(guess.from_draft for guess in run.guesses) for run in runs]
        spent += sum(self._draft(sum(n > depth for n in drafts)) for depth in range(max(drafts)))
        tokens = sum(len(update.tokens) for update in outcomes.values())
        rate = 1 - 0.9 ** len(runs)
        self._yield += rate * (tokens / len(runs) - self._yield)
        self._effort += rate * (spent / plain - self._effort)

    def _draft_chance(self, run: Run) -> float:
        overall = self._overall.draft.chance(_DRAFT_PRIOR, 2)
        return self._records[run.chunk.sequence].draft.chance(overall, 8)

    def _gain(self, run: Run, chance: float, rows: int) -> float:
        """Seconds saved by having the target check one more guess, which has this chance."""
        return run.chance * chance * self._token_seconds - self._target.of_next_row(rows)

    def _worth_catching_up(self, run: Run, behind: int) -> bool:
        """Whether the draft will earn back the time to read the tokens that it has not seen."""
        sequence = run.chunk.sequence
        generated = len(sequence.ids) - sequence.prompt_length
        horizon = min(sequence.max_length - len(sequence.ids), max(_SHORTEST_HORIZON, generated))
        # A draft saves about chance² of the time of plain decoding.
        saved = horizon * self._plain_token_seconds * self._draft_chance(run) ** 2
        return (behind - 1) * self._draft.per_row <= saved


def _note(record: _Record, run: Run, update: Update) -> None:
    """Count every guess and offer whose position was reached, even if it was not checked."""
    for index, token in enumerate(update.tokens):
        if index in run.offers:
            length, offered = run.offers[index]
            record.by_match[_match_class(length)].record(offered == token.id)
        if index < len(run.guesses) and (guess := run.guesses[index]).from_draft:
            kept = token.drafted or guess.token == token.id
            record.draft.record(kept)
            if guess.lead is not None:
                record.by_lead[_lead_class(guess.lead)].record(kept)
