"""The one loop: schedule, guess, launch, collect, commit. Plain decoding is a step with no guesses.

On a GPU the next step is launched as soon as the last is committed. Everything else (grammars'
masks, learning, caching, making updates, and what the caller does between steps) runs beside it.
"""

import asyncio
import time
from dataclasses import dataclass
from functools import partial

from lockstep.errors import LockstepError
from lockstep_generator.data.limits import Limits
from lockstep_generator.data.plan import Outputs
from lockstep_generator.data.request import Request
from lockstep_generator.engine.adapters import Adapters
from lockstep_generator.engine.updates import updates_of
from lockstep_generator.execution.executor import TargetExecutor
from lockstep_generator.execution.failures import report
from lockstep_generator.grammars.compiler import GrammarCompiler
from lockstep_generator.grammars.grammar import Grammar
from lockstep_generator.scheduling.scheduler import Scheduler
from lockstep_generator.scheduling.sequence import Sequence, Update
from lockstep_generator.scheduling.step import Commit, Step
from lockstep_generator.speculation.acceptance import accept
from lockstep_generator.speculation.predictor import Predictor
from lockstep_generator.speculation.runs import Runs
from lockstep_generator.speculation.speculator import Speculator


@dataclass
class _Launched:
    step: Step
    runs: Runs | None = None
    time: float = 0.0
    failure: Exception | None = None


class Engine:
    """Any thread may accept a request and read fingerprints. All else belongs to one thread."""

    def __init__(
        self,
        limits: Limits,
        scheduler: Scheduler,
        executor: TargetExecutor,
        speculator: Speculator | None,
        grammars: GrammarCompiler,
        asynchronous: bool,
        fingerprint: str = "",
    ) -> None:
        """On an `asynchronous` device, a step launches the next before it returns its updates.

        Scheduling still waits for the commit, so it never works from a guess at the results.
        """
        self.limits, self.scheduler, self._grammars = limits, scheduler, grammars
        self._executor, self._speculator, self._asynchronous = executor, speculator, asynchronous
        self._predictor = Predictor(scheduler, asynchronous)
        self.fingerprint, self.adapters, self.paused = fingerprint, Adapters(), False
        self._launched: _Launched | None = None
        self._unsent: list[Update] = []  # Made between steps. The next step returns them.

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        has_sequences = self.scheduler.running or self.scheduler.waiting
        return bool(self._unsent or self._launched or (has_sequences and not self.paused))

    def fingerprint_of(self, adapter: str) -> str:
        """What a request that names this adapter, or none, would begin under."""
        weights = self.fingerprint
        return self.adapters.find(adapter).fingerprint(weights) if adapter else weights

    def accept(self, request: Request) -> Sequence:
        """The sequence to `add` for a request, or InvalidRequestError."""
        self.limits.check(request)
        constraint = request.constraint
        grammar = self._grammars.compile(constraint, request) if constraint else None
        return self._new_sequence(request, grammar)

    async def accept_async(self, request: Request) -> Sequence:
        """The same for an event loop, where what takes long must hold up nobody else."""
        self.limits.check(request)
        constraint = request.constraint
        grammar = await self._grammars.compile_async(constraint, request) if constraint else None
        sequence = self._new_sequence(request, grammar)
        if sequence.prediction and request.resumed_ids:
            await asyncio.to_thread(sequence.aligned_prediction)
        return sequence

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)
        self._follow_weights(sequence)  # They may have changed since it was accepted.

    def cancel(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self.adapters.release_unused()

    def pause(self) -> None:
        """Finish the step in flight and launch no other, so the weights may be overwritten."""
        self.paused = True
        self._unsent = self.step()

    def resume(self) -> None:
        self.paused = False

    def reset_prefix_cache(self) -> None:
        """For the draft too, which has the same pages. Running sequences keep theirs."""
        self.scheduler.pool.forget_cached()

    def weights_changed(self, fingerprint: str) -> None:
        """Have every sequence compute its KV cache again, and go on under the new weights.

        One whose caller could not tell where they changed ends with an error instead.
        """
        assert self._launched is None, "pause before the weights are overwritten"
        self.fingerprint = fingerprint
        self.scheduler.discard_kv_cache()
        for sequence in list(self.scheduler.waiting):
            self._follow_weights(sequence)

    def step(self) -> list[Update]:
        """A sequence may have two updates, after a pause."""
        updates = self._step()
        self.adapters.release_unused()
        unsent, self._unsent = self._unsent, []
        return unsent + updates

    def _new_sequence(self, request: Request, grammar: Grammar | None) -> Sequence:
        new = partial(Sequence, request, self.limits, grammar, self.fingerprint)
        return self.adapters.bind(request.adapter, new) if request.adapter else new()

    def _follow_weights(self, sequence: Sequence) -> None:
        if sequence.weights != self.fingerprint:
            try:
                sequence.change_weights(self.fingerprint)
            except LockstepError as error:
                self.cancel(sequence)
                self._unsent.append(Update(sequence, error=error))

    def _step(self) -> list[Update]:
        launched, self._launched = self._launched or self._launch(), None
        if launched is None:
            return []
        try:
            if launched.failure:
                raise launched.failure
            outputs = self._executor.collect()
        except Exception as cause:
            report(cause)
            self._executor.check_device()
            return self._retry_one_by_one(launched.step)
        seconds = time.perf_counter() - launched.time
        commit = self._commit(launched.step, outputs)

        if self._asynchronous:
            self._launched = self._launch()
        if self._speculator and launched.runs is not None:
            self._speculator.learn(launched.runs, commit.accepted, seconds)
        return self._finish(commit)

    def _launch(self) -> _Launched | None:
        if self.paused:
            return None
        launched = _Launched(self.scheduler.schedule())
        if not launched.step.rows:
            return None
        try:
            self._predictor.propose(launched.step)
            if self._speculator:
                launched.runs = self._speculator.propose(launched.step)
            launched.time = time.perf_counter()
            self._execute(launched.step)
        except Exception as cause:
            launched.failure = cause
        return launched

    def _execute(self, step: Step) -> None:
        table = self.scheduler.table
        self.scheduler.retention.prepare(step)
        self._executor.launch(step.plan(table))
        table.edits_arrived()
        self._executor.sample(step.masks(table))

    def _commit(self, step: Step, outputs: Outputs) -> Commit:
        accepted = accept(step, outputs, self.scheduler.table.is_stop)
        return self.scheduler.commit(step, outputs, accepted)

    def _finish(self, commit: Commit) -> list[Update]:
        self.scheduler.cache_decoded_pages(commit)
        return updates_of(commit)

    def _retry_one_by_one(self, failed: Step) -> list[Update]:
        """Finds out whose fault a failed step was. Computing a row again gives the same bits.

        The guesses are left out: the fault may be theirs, and a guess must fail nothing.
        """
        updates, scheduler = [], self.scheduler
        scheduler.retention.recover()
        for sequence, end in zip(failed.sequences, failed.ends.tolist(), strict=True):
            while step := scheduler.schedule_alone(sequence, end):
                try:
                    self._execute(step)
                    outputs = self._executor.collect()
                except Exception as cause:
                    self._executor.check_device()
                    scheduler.remove(sequence)
                    scheduler.retention.recover()
                    updates.append(Update(sequence, error=report(cause)))
                else:
                    updates += self._finish(self._commit(step, outputs))
        return updates
