"""The real scheduler, speculator and policy around made-up models, on a made-up clock."""

from dataclasses import dataclass
from unittest import mock

from lockstep_generator.data.limits import Limits
from lockstep_generator.data.request import Request, Token
from lockstep_generator.engine.loop import Engine
from lockstep_generator.scheduling.scheduler import Scheduler
from lockstep_generator.speculation.run import Guess
from lockstep_generator.speculation.speculator import Speculator
from tests.support.engines import run


@dataclass
class Script:
    """A prompt, its answer, and the draft's (token, lead) at each position of that answer."""

    prompt: list[int]
    answer: list[int]
    guesses: list[tuple[int, float]]


def target_seconds(rows):
    """Like a 1.7B model on two cores: seven rows are nearly free, and later ones are not."""
    return max(0.068 + 0.0013 * rows, 0.012 + 0.0084 * rows)


def draft_seconds(rows):
    return max(0.0034 + 0.0002 * rows, 0.003 + 0.0007 * rows)


class Simulation:
    """Stands in for the seating, the executor and the drafter."""

    def __init__(self, policy, with_draft=True):
        self.now, self.draft_rows, self.longest_run = 0.0, 0, 0
        self._scripts, self._tokens = {}, {}
        scheduler = Scheduler(4096, 256, 256, prefix_cache=False)
        speculator = policy and Speculator(scheduler, self, policy, self if with_draft else None)
        self._engine = Engine(
            Limits(2**20, (), 8192, 0, 0), scheduler, self, self, speculator, None
        )

    def seconds_for(self, scripts):
        """To answer all of them, sent together."""
        self._scripts, started = {str(n): script for n, script in enumerate(scripts)}, self.now
        requests = [
            Request(tuple(script.prompt), max_tokens=len(script.answer), cache_salt=name)
            for name, script in self._scripts.items()
        ]
        with mock.patch("time.perf_counter", side_effect=lambda: self.now):
            answers = run(self._engine, requests)
        assert [answer.ids for answer in answers] == [script.answer for script in scripts]
        return self.now - started

    def stage_chunk(self, chunk):
        pass

    def stage(self, sequence, start, ids):
        self._tokens |= {(sequence, at): token for at, token in enumerate(ids, start)}

    def run(self, chunks):
        self.now += target_seconds(sum(len(chunk.rows) for chunk in chunks))
        self.longest_run = max(self.longest_run, *(chunk.guesses for chunk in chunks))
        results = [([], [self._sample(it, at + 1) for at in it.sampling_rows]) for it in chunks]
        self._tokens = {}
        return results

    def reaches(self, run):
        return True

    def rows_behind(self, run):
        return run.end - run.chunk.sequence.drafted

    def guess(self, runs):
        rows, guesses = sum(map(self.rows_behind, runs)), {}
        self.now += draft_seconds(rows)
        self.draft_rows += rows
        for each in runs:
            sequence = each.chunk.sequence
            token, lead = self._script(sequence).guesses[each.end - sequence.prompt_length]
            sequence.drafted, guesses[each] = each.end, Guess(token, True, lead)
            self.stage(sequence, each.end, [token])
        return guesses, rows

    def _script(self, sequence):
        return self._scripts[sequence.request.cache_salt]

    def _sample(self, chunk, position):
        token = self._script(chunk.sequence).answer[position - chunk.sequence.prompt_length]
        kept = position in chunk.rows and self._tokens[chunk.sequence, position] == token
        return Token(token, -1.0, 1, [], [], kept)
