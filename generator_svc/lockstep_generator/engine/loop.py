"""The one loop: plan, guess, execute, commit. Plain decoding is a step with no guesses."""

import time

from lockstep_generator.data.limits import Limits
from lockstep_generator.data.request import Request
from lockstep_generator.execution.executor import Executor
from lockstep_generator.execution.failures import report
from lockstep_generator.execution.seating import Seating
from lockstep_generator.grammars.compiler import GrammarCompiler
from lockstep_generator.scheduling.scheduler import Scheduler
from lockstep_generator.scheduling.sequence import Chunk, Sequence, Update
from lockstep_generator.speculation.speculator import Speculator


class Engine:
    """Any thread may call `accept`. All else belongs to one thread."""

    def __init__(
        self,
        limits: Limits,
        scheduler: Scheduler,
        seating: Seating,
        executor: Executor,
        speculator: Speculator | None,
        grammars: GrammarCompiler,
    ) -> None:
        self.limits, self.scheduler, self._grammars = limits, scheduler, grammars
        self._seating, self._executor, self._speculator = seating, executor, speculator

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def accept(self, request: Request) -> Sequence:
        """The sequence to `add` for a request, or InvalidRequestError."""
        self.limits.check(request)
        constraint = request.constraint
        grammar = self._grammars.compile(constraint, request) if constraint else None
        return Sequence(request, self.limits, grammar)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def cancel(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    def step(self) -> list[Update]:
        chunks = self.scheduler.plan()
        if not chunks:
            return []
        try:
            for chunk in chunks:
                self._seating.stage_chunk(chunk)
            if self._speculator:
                self._speculator.propose(chunks)
            started = time.perf_counter()
            results = self._executor.run(chunks)
            seconds = time.perf_counter() - started
        except Exception as cause:
            report(cause)
            self._executor.check_device()
            return [self._retry_alone(chunk) for chunk in chunks]

        updates = [
            self.scheduler.commit(chunk, scores, samples)
            for chunk, (scores, samples) in zip(chunks, results, strict=True)
        ]
        if self._speculator:
            self._speculator.learn(updates, self.scheduler.planned_rows, seconds)
        return updates

    def _retry_alone(self, chunk: Chunk) -> Update:
        """Finds out whose fault a failed step was. Computing a row again gives the same bits."""
        chunk.guesses = 0  # The fault may be theirs, and a guess must fail nothing.
        try:
            self._seating.stage_chunk(chunk)
            ((scores, samples),) = self._executor.run([chunk])
        except Exception as cause:
            self.scheduler.remove(chunk.sequence)
            return Update(chunk.sequence, error=report(cause))
        return self.scheduler.commit(chunk, scores, samples)
