"""Lengthens a step's chunks with guesses, from grammar, lookup and draft, as the policy says.

Each round works on all runs at once. Only a grammar needs Python for each guess.
"""

import logging
import time

import numpy as np

from lockstep.settings import MAX_GUESSES
from lockstep_generator.data.slots import Array
from lockstep_generator.grammars.grammar import Grammar
from lockstep_generator.scheduling.scheduler import Scheduler
from lockstep_generator.scheduling.step import Accepted, Step
from lockstep_generator.speculation.drafter import Drafter
from lockstep_generator.speculation.lookup import LONGEST_MATCH, continuations, find_matches
from lockstep_generator.speculation.policy import Policy
from lockstep_generator.speculation.runs import ON_DEVICE, Proposals, Runs, prefix_indexes

logger = logging.getLogger(__name__)

# Guessing under a grammar needs its masks before the pass, while a GPU has nothing to do. With more
# constrained sequences than this, none guesses, and their masks are made during the pass.
_MOST_GRAMMARS_BEFORE_A_PASS = 8


class Speculator:
    def __init__(
        self, scheduler: Scheduler, policy: Policy, drafter: Drafter | None, asynchronous: bool
    ) -> None:
        self._scheduler, self._table = scheduler, scheduler.table
        self._policy, self._drafter, self._asynchronous = policy, drafter, asynchronous
        find_matches(self._table.tables.tokens, *np.zeros((2, 0), np.int64))  # Compiles it.

    def propose(self, step: Step) -> Runs:
        """For the decoding chunks that have no guesses from a prediction."""
        ready = step.is_decoding & self._table.speculates[step.slots] & (step.guesses == 0)
        constrained = (ready & step.constrained).nonzero()[0].tolist()
        if self._asynchronous and len(constrained) > _MOST_GRAMMARS_BEFORE_A_PASS:
            ready[constrained] = False
        else:
            ready[[it for it in constrained if not step.sequences[it].advanced_grammar()]] = False
        runs = Runs(step, ready.nonzero()[0], self._table)
        if not len(runs):
            return runs
        self._policy.begin(runs)
        if self._drafter:
            self._drafter.skip_cached(runs.slots)
        growing = np.arange(len(runs))
        # N-gram lookup needs every id on the host, so it ends at a draft token that is on the GPU.
        on_host = np.ones(len(runs), bool)
        while len(growing):
            self._guess_for_free(runs, growing[on_host[growing]])
            growing = self._draft(runs, growing, on_host)
        return runs

    def learn(self, runs: Runs, accepted: Accepted, seconds: float) -> None:
        """Hear how a step went, and how long the target took over it."""
        self._policy.learn(runs, accepted, seconds)

    def _guess_for_free(self, runs: Runs, which: Array) -> None:
        """Take the tokens that a grammar forces or lookup finds, as long as they are wanted."""
        while len(which):
            constrained = which[runs.constrained[which]]
            for run in constrained.tolist():
                self._take_forced(runs, run)
            depths = runs.depths(constrained)
            self._look_up(runs, which)
            which = constrained[runs.depths(constrained) > depths]

    def _take_forced(self, runs: Runs, run: int) -> None:
        grammar, which = _grammar(runs, run), np.array([run])
        while (token := grammar.forced()) is not None and self._room(runs, which)[0]:
            chance = self._policy.rate_forced(runs, run)
            if not self._add(runs, which, np.array([[token]]), np.array([[chance]]))[0]:
                return

    def _look_up(self, runs: Runs, which: Array) -> None:
        if not len(which := self._policy.wants_lookup(runs, which, self._lag(runs, which))):
            return
        tokens, slots, depths = self._table.tables.tokens, runs.slots[which], runs.depths(which)
        ends = runs.known[which] + depths
        matches, followers = find_matches(tokens, slots, ends)
        if not len(found := matches.nonzero()[0]):
            return
        which, room = which[found], self._room(runs, which[found])
        if not (most := int(room.max())):
            return
        guesses = continuations(tokens, slots[found], ends[found], followers[found], most)
        ahead = np.arange(most)
        lengths = np.minimum(matches[found, None] + ahead, LONGEST_MATCH) * (ahead < room[:, None])
        chances = self._policy.rate_lookup(runs, which, lengths, self._lag(runs, which))
        counts = self._add(runs, which, guesses, chances)
        # The policy also learns from the first guess that was not taken.
        rows, columns = seen = prefix_indexes(np.minimum(counts + 1, room))
        runs.looked_up.append(
            Proposals(which[rows], depths[found][rows] + columns, guesses[seen], lengths[seen])
        )

    def _draft(self, runs: Runs, which: Array, on_host: Array) -> Array:
        """Give one more guess to the runs that want it, and return those that may go on."""
        if self._drafter is None:
            return which[:0]
        lag = self._lag(runs, which)
        able = ((lag > 0) & (self._room(runs, which) > 0)).nonzero()[0]
        if not len(able) or not len(
            which := self._policy.wants_draft(runs, which[able], lag[able])
        ):
            return which[:0]
        started = time.perf_counter()
        try:
            guesses, rows = self._drafter.guess(runs, which)
        except Exception:
            logger.exception("the draft failed; the target carries on without it")
            self._drafter = None
            return which[:0]
        self._policy.timed_draft(runs, rows, time.perf_counter() - started, guesses.are_on_host)
        runs.drafted.append(guesses)
        which, chances = guesses.which, self._policy.rate_drafted(runs, guesses)
        on_host[which] &= guesses.are_on_host
        growing: Array = which[
            self._add(runs, which, guesses.tokens[:, None], chances[:, None]) > 0
        ]
        return growing

    def _add(self, runs: Runs, which: Array, tokens: Array, chances: Array) -> Array:
        """Add each run's [guesses] to the target's pass, up to the first that is not worth a row.

        That is one with no chance, a stop token, or one that the grammar forbids. Returns how many.
        """
        step, chunks, slots = runs.step, runs.chunks[which], runs.slots[which]
        ends, on_host = runs.known[which] + runs.depths(which), ON_DEVICE not in tokens[:1]
        usable = chances > 0
        if on_host:
            usable &= ~self._table.is_stop[slots[:, None], tokens]
        wanted: Array = np.logical_and.accumulate(usable, axis=1).sum(axis=1)
        if not wanted.any():
            return wanted
        counts = self._scheduler.add_guesses(step, chunks, wanted)
        for index in runs.constrained[which].nonzero()[0].tolist():
            grammar, allowed = _grammar(runs, which[index]), 0
            while allowed < counts[index] and _takes(grammar, int(tokens[index, allowed])):
                allowed += 1
            step.drop_guesses(chunks[index], int(counts[index]) - allowed)
            counts[index] = allowed
        taken = np.arange(tokens.shape[1]) < counts[:, None]
        runs.chance[which] *= chances.prod(axis=1, where=taken)
        if on_host:
            rows, columns = taken.nonzero()
            self._table.write_tokens(slots[rows], ends[rows] + columns, tokens[taken])
        return counts

    def _room(self, runs: Runs, which: Array) -> Array:
        room = self._scheduler.room_for_guesses(runs.step, runs.chunks[which])
        np.minimum(room, MAX_GUESSES - runs.depths(which), out=room)
        for index in runs.constrained[which].nonzero()[0].tolist():
            room[index] *= _grammar(runs, which[index]).takes_guesses
        return room

    def _lag(self, runs: Runs, which: Array) -> Array:
        return self._drafter.lag(runs, which) if self._drafter else np.zeros_like(which)


def _grammar(runs: Runs, run: int) -> Grammar:
    grammar: Grammar | None = runs.step.sequences[runs.chunks[run]].grammar
    assert grammar is not None
    return grammar


def _takes(grammar: Grammar, token: int) -> bool:
    return grammar.takes_guesses and grammar.guess(token)
