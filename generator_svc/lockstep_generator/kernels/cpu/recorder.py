"""Runs launches as they come, or records them to be replayed, as a CUDA graph is."""

from collections.abc import Callable
from functools import partial

from lockstep_generator.kernels.cpu.team import Launch, Program, Team


class Recorder:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._launches: list[Launch] = []  # Since the last step.
        self._steps: list[Callable[[], object]] | None = None  # While it records.

    def launch(self, *launches: Launch) -> None:
        if self._steps is None:
            self._team.run(Program(launches))
        else:
            self._launches += launches

    def enqueue(self, operation: Callable[[], object]) -> None:
        """It needs Python, so it ends a program."""
        if self._steps is None:
            operation()
        else:
            self._steps += [*self._program(), operation]

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        self._steps = []
        try:
            run()
            steps = [*self._steps, *self._program()]
        finally:
            self._steps, self._launches = None, []

        def replay() -> None:
            for step in steps:
                step()

        return replay

    def _program(self) -> list[Callable[[], object]]:
        launches, self._launches = self._launches, []
        return [partial(self._team.run, Program(launches))] if launches else []
