"""Lengthens a step's chunks with guesses, from grammar, lookup and draft, as the policy says."""

import logging
import time
from weakref import WeakKeyDictionary

from lockstep.settings import MAX_GUESSES
from lockstep_generator.execution.seating import Seating
from lockstep_generator.scheduling.scheduler import Scheduler
from lockstep_generator.scheduling.sequence import Chunk, Sequence, Update
from lockstep_generator.speculation.drafter import Drafter
from lockstep_generator.speculation.lookup import Lookup
from lockstep_generator.speculation.policy import Policy
from lockstep_generator.speculation.run import Guess, Run

logger = logging.getLogger(__name__)


class Speculator:
    def __init__(
        self, scheduler: Scheduler, seating: Seating, policy: Policy, drafter: Drafter | None
    ) -> None:
        self._scheduler, self._seating = scheduler, seating
        self._policy, self._drafter = policy, drafter
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()
        self._runs: list[Run] = []

    def propose(self, chunks: list[Chunk]) -> None:
        """Only a sequence that is down to its last known token guesses: no first token waits."""
        self._runs = growing = [
            Run(chunk)
            for chunk in chunks
            if chunk.sequence.request.speculate and len(chunk.rows) == len(chunk.sampling_rows) == 1
        ]
        self._policy.begin(self._runs)
        for run in self._runs:
            lookup = self._lookups.setdefault(run.chunk.sequence, Lookup())
            lookup.extend(run.chunk.sequence.ids[len(lookup) :])
        while growing:
            for run in growing:
                self._guess_for_free(run)
            growing = self._draft(growing)
        for run in self._runs:
            self._lookups[run.chunk.sequence].truncate(run.chunk.end)

    def learn(self, updates: list[Update], rows: int, seconds: float) -> None:
        """Hear how the step went, and how long the target took over its rows."""
        by_sequence = {update.sequence: update for update in updates}
        outcomes = {run: by_sequence[run.chunk.sequence] for run in self._runs}
        self._policy.learn(outcomes, rows, seconds)
        self._runs = []

    def _guess_for_free(self, run: Run) -> None:
        """Take the tokens that the grammar forces or lookup offers, as long as they are wanted."""
        sequence = run.chunk.sequence
        lookup = self._lookups[sequence]
        # Lookup falls behind, and so this stops, at a guess that stays on the device.
        while len(lookup) == run.end and self._is_open(run):
            rows = self._scheduler.planned_rows
            if sequence.grammar and (token := sequence.grammar.forced()) is not None:
                chance = self._policy.rate_forced(run, rows)
            elif match := lookup.find():
                token = lookup.token(match)
                run.offers[len(run.guesses)] = match.length, token
                chance = self._policy.rate_lookup(run, match.length, rows, self._behind(run))
            else:
                return
            if not (chance and self._check(run, Guess(token, from_draft=False), chance)):
                return

    def _draft(self, runs: list[Run]) -> list[Run]:
        """Give one more guess to the runs that want it, and return those that may go on."""
        behind = {run: rows for run in runs if self._is_open(run) and (rows := self._behind(run))}
        chosen = self._policy.wants_draft(behind, self._scheduler.planned_rows)
        if self._drafter is None or not chosen:
            return []
        started = time.perf_counter()
        try:
            guesses, rows = self._drafter.guess(chosen)
        except Exception:
            logger.exception("the draft failed; the target carries on without it")
            self._drafter = None
            return []
        waited = any(guess.token is not None for guess in guesses.values())
        self._policy.timed_draft(rows, time.perf_counter() - started, waited)
        growing = []
        for run, guess in guesses.items():
            chance = self._policy.rate_drafted(run, guess, self._scheduler.planned_rows)
            if chance and self._is_open(run) and self._check(run, guess, chance):
                growing.append(run)
            else:
                run.guesses.append(guess)  # The policy still learns whether it was right.
        return growing

    def _check(self, run: Run, guess: Guess, chance: float) -> bool:
        """Add a guess to the target's pass, unless nothing could follow it."""
        sequence, known = run.chunk.sequence, () if guess.token is None else (guess.token,)
        for token in known:
            if token in sequence.stop_ids or (
                sequence.grammar and not sequence.grammar.guess(token)
            ):
                return False
        if self._scheduler.add_guess(run.chunk) or not guess.from_draft:
            self._seating.stage(sequence, run.end, known)
        self._lookups[sequence].extend(known)
        run.guesses.append(guess)
        run.chance *= chance
        return True

    def _is_open(self, run: Run) -> bool:
        grammar = run.chunk.sequence.grammar
        return (
            len(run.guesses) < MAX_GUESSES
            and (grammar is None or grammar.takes_guesses)
            and self._scheduler.has_room_for_guess(run.chunk)
        )

    def _behind(self, run: Run) -> int | None:
        if self._drafter is None or not self._drafter.reaches(run):
            return None
        return self._drafter.rows_behind(run)
