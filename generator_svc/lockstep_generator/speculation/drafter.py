"""Guesses with a small model, which samples with the request's own settings and noise."""

from lockstep_generator.data.slots import PAGE_SIZE
from lockstep_generator.execution.runner import Batch, ModelRunner
from lockstep_generator.execution.transfer import download
from lockstep_generator.scheduling.sequence import Sequence
from lockstep_generator.speculation.run import Guess, Run


class Drafter:
    """It computes a sequence's tokens only once it is asked to guess, so at rest it is free."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner

    def reaches(self, run: Run) -> bool:
        return run.end <= self.runner.max_length

    def rows_behind(self, run: Run) -> int:
        """How many rows it must compute to give this run another guess."""
        _skip_shared_pages(run.chunk.sequence)
        return run.end - run.chunk.sequence.drafted

    def guess(self, runs: list[Run]) -> tuple[dict[Run, Guess], int]:
        """One pass: a guess for each run that it catches up with, and how many rows it took."""
        batch = Batch()
        last_rows: dict[Run, int] = {}
        for run in sorted(runs, key=self.rows_behind):
            sequence = run.chunk.sequence
            count = min(self.rows_behind(run), self.runner.max_rows - len(batch))
            batch.add(sequence.slot, range(sequence.drafted, sequence.drafted + count))
            sequence.drafted += count
            if sequence.drafted == run.end:
                last_rows[run] = len(batch) - 1
            # Marked before the pass, so that others in it skip them: a layer stores all keys and
            # values before it reads any.
            for page in sequence.pages[: min(sequence.drafted, len(sequence.ids)) // PAGE_SIZE]:
                page.drafted = True
        masks = [
            (run.chunk.sequence.slot, run.end - 1, grammar.masks[-1:])
            for run in last_rows
            if (grammar := run.chunk.sequence.grammar)
        ]
        self.runner.seating.bind(masks)
        self.runner.forward(batch)

        guesses: list[Guess] = []
        for ids, leads in self.runner.extend(list(last_rows.values())):
            # Reading guesses makes the host wait for a GPU, so only a grammar is reason enough.
            if ids.is_cpu or masks:
                pairs = zip(*(each.tolist() for each in download(ids, leads)), strict=True)
                guesses += [Guess(token, True, lead) for token, lead in pairs]
            else:
                guesses += [Guess(None, True)] * len(ids)
        return dict(zip(last_rows, guesses, strict=True)), len(batch)


def _skip_shared_pages(sequence: Sequence) -> None:
    last = len(sequence.ids) - 1  # Its logits are needed, so it is never skipped.
    while sequence.drafted < last and sequence.pages[sequence.drafted // PAGE_SIZE].drafted:
        sequence.drafted = min(last, (sequence.drafted // PAGE_SIZE + 1) * PAGE_SIZE)
