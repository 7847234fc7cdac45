"""`--speculate auto`: make a guess when the time it should save exceeds the time it takes.

A guess saves one token's time if it and all before it are kept. It takes one more row in the
target's pass and, from the draft, its share of a draft pass. Every term is measured as we go.
"""

import numpy as np

from lockstep_generator.data.slots import Array
from lockstep_generator.scheduling.step import Accepted
from lockstep_generator.speculation.estimates import AcceptanceRates, PassCost
from lockstep_generator.speculation.lookup import LONGEST_MATCH
from lockstep_generator.speculation.policy import Policy
from lockstep_generator.speculation.runs import Proposals, Runs

# Evidence fades each step, even while the draft rests, so a draft that did badly is tried again.
_FADE_OVERALL, _FADE_SEQUENCE = 0.997, 0.97
_DRAFT_PRIOR = 0.7
_SHORTEST_HORIZON = 64  # Tokens that a sequence is expected to go on for, at least.

# Acceptance is counted for these kinds of guess: any of the draft's, then lookup's by the length of
# the match. The draft's are also counted by its margin over its second choice.
_DRAFT = 0
_KIND_OF_MATCH = (2 * np.log2(np.maximum(np.arange(LONGEST_MATCH + 1), 2))).astype(int)
_MARGIN_EDGES = 2 ** (np.arange(1, 10) / 3) - 1


class AdaptiveDepth(Policy):
    def __init__(self, target_cost: PassCost, draft_cost: PassCost | None, slots: int) -> None:
        self._target = target_cost
        self._draft = draft_cost or target_cost  # Unused with no draft.
        kinds = _KIND_OF_MATCH.max() + 1
        self._overall, self._by_slot = AcceptanceRates(kinds), AcceptanceRates(slots, kinds)
        self._by_margin = AcceptanceRates(len(_MARGIN_EDGES) + 1)
        self._admissions = np.zeros(slots, np.int64)  # Whose rates each slot holds.
        # Recent steps' tokens and time, each against what plain decoding would have had.
        self._yield = self._effort = 1.0

        # For the step that is being planned:
        self._token_seconds = self._draft_share = 0.0
        self._draft_chance = self._affordable_lag = np.zeros(0)  # By run.

    def begin(self, runs: Runs) -> None:
        if len(new := runs.slots[self._admissions[runs.slots] != runs.admissions]):
            self._by_slot.fade(new, 0.0)
            self._admissions[runs.slots] = runs.admissions
        plain_token_seconds = self._target(len(runs)) / len(runs)
        self._token_seconds = plain_token_seconds * min(1.0, self._effort / self._yield)
        self._draft_share = self._draft(len(runs)) / len(runs)
        overall = self._overall.chance(_DRAFT, _DRAFT_PRIOR, 2)
        self._draft_chance = self._by_slot.chance((runs.slots, _DRAFT), overall, 8)
        # A draft saves about chance² of the time of plain decoding, which must earn back the time
        # that it takes to read the tokens it has not seen.
        horizon = np.minimum(runs.remaining, np.maximum(runs.generated, _SHORTEST_HORIZON))
        saved = horizon * self._draft_chance**2
        self._affordable_lag = 1 + saved * (plain_token_seconds / self._draft.per_row)

    def rate_lookup(self, runs: Runs, which: Array, lengths: Array, lag: Array) -> Array:
        kinds = _KIND_OF_MATCH[lengths]
        overall = self._overall.chance(kinds, lengths / (lengths + 4), 4)
        chances = self._by_slot.chance((runs.slots[which, None], kinds), overall, 4) * (lengths > 0)
        savings = (runs.chance[which, None] * self._token_seconds) * chances.cumprod(axis=1)
        if lag.any():
            # The draft reads the same earlier text, so it tends to be right where either would be.
            misses = 1 / np.maximum(chances, 1e-9) - 1
            better = savings * misses * self._draft_chance[which, None] > self._draft_share
            lags = lag[:, None] + np.arange(lengths.shape[1])
            better &= (lag > 0)[:, None] & (lags <= self._affordable_lag[which, None])
            savings *= np.logical_and.accumulate(~better, axis=1)
        worth: Array = chances * self._pays(runs, savings)
        return worth

    def rate_forced(self, runs: Runs, run: int) -> float:
        return float(self._pays(runs, runs.chance[run : run + 1] * self._token_seconds)[0])

    def wants_draft(self, runs: Runs, which: Array, lag: Array) -> Array:
        which = which[lag <= self._affordable_lag[which]]
        savings = runs.chance[which] * self._draft_chance[which] * self._token_seconds
        order = (-savings).argsort(kind="stable")
        gains = savings[order] - self._target.of_next_rows(runs.step.rows, len(which))
        count = int(np.count_nonzero(gains > self._draft.of_next_rows(1, len(which))))
        chosen: Array = which[order[: count if gains[:count].sum() > self._draft(count) else 0]]
        return chosen

    def rate_drafted(self, runs: Runs, guesses: Proposals) -> Array:
        chances, margins = self._draft_chance[guesses.which], guesses.evidence
        if guesses.are_on_host:
            # The prior has the draft's share of misses fall off with its margin.
            prior = np.where(margins >= 0, chances ** (4 * np.exp(margins / -1.2) + 0.1), 0.0)
            chances = self._by_margin.chance(_MARGIN_EDGES.searchsorted(margins), prior, 8)
        savings = runs.chance[guesses.which] * chances * self._token_seconds
        worth: Array = chances * self._pays(runs, savings)
        return worth

    def timed_draft(self, runs: Runs, rows: int, seconds: float, waited: bool) -> None:
        if waited:
            self._draft.record(rows, seconds)
        else:
            runs.draft_backlog += max(0.0, self._draft(rows) - seconds)

    def learn(self, runs: Runs, accepted: Accepted, seconds: float) -> None:
        self._target.record(runs.step.rows, seconds - runs.draft_backlog)
        if not len(runs):
            return
        self._overall.fade(..., _FADE_OVERALL)
        self._by_margin.fade(..., _FADE_OVERALL)
        self._by_slot.fade(runs.slots, _FADE_SEQUENCE)
        if runs.looked_up:
            which, lengths, right = runs.verdicts(runs.looked_up, accepted)
            self._record(runs, which, _KIND_OF_MATCH[lengths], right)
        if runs.drafted:
            which, margins, right = runs.verdicts(runs.drafted, accepted)
            self._record(runs, which, np.full(len(which), _DRAFT), right)
            read = ~np.isnan(margins)
            self._by_margin.record(_MARGIN_EDGES.searchsorted(margins[read]), right[read])

        # Modelled, not timed, so that prompts computed in the same step do not count.
        spent = self._target(len(runs) + int(runs.step.guesses[runs.chunks].sum()))
        spent += sum(self._draft(len(it.which)) for it in runs.drafted if len(it.which))
        rate = 1 - 0.9 ** len(runs)
        self._yield += rate * (int(accepted.counts[runs.chunks].sum()) / len(runs) - self._yield)
        self._effort += rate * (spent / self._target(len(runs)) - self._effort)

    def _record(self, runs: Runs, which: Array, kinds: Array, right: Array) -> None:
        self._overall.record(kinds, right)
        slots = runs.slots[which]
        same = self._admissions[slots] == runs.admissions[which]  # Else another has the slot now.
        self._by_slot.record((slots[same], kinds[same]), right[same])

    def _pays(self, runs: Runs, savings: Array) -> Array:
        """Whether each guess saves more than its row costs. The best get the cheapest rows."""
        best = -np.sort(-savings[savings > 0])
        count = np.count_nonzero(best > self._target.of_next_rows(runs.step.rows, len(best)))
        if count == len(best):
            return savings > 0
        # Equal savings go in order, so that of many alike not all are taken or left.
        pays: Array = savings > best[count]
        ties = (savings == best[count]).ravel().nonzero()[0]
        pays.flat[ties[: count - np.count_nonzero(pays)]] = True
        return pays
