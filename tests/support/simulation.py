"""The real scheduler, speculator and policy around made-up models, on a made-up clock."""

from dataclasses import dataclass
from unittest import mock

import numpy as np

from lockstep_generator.data.limits import Limits
from lockstep_generator.data.plan import Outputs
from lockstep_generator.data.request import Request
from lockstep_generator.data.scores import Scores
from lockstep_generator.data.slots import SlotLayout
from lockstep_generator.engine.loop import Engine
from lockstep_generator.scheduling.scheduler import Scheduler
from lockstep_generator.speculation.drafter import Drafter
from lockstep_generator.speculation.speculator import Speculator
from tests.support.engines import run

SLOTS = 64


@dataclass
class Script:
    """A prompt, its answer, and the draft's (token, margin) at each position of that answer."""

    prompt: list[int]
    answer: list[int]
    guesses: list[tuple[int, float]]
    prediction: tuple[int, ...] = ()


def target_seconds(rows):
    """Like a 1.7B model on two cores: seven rows are nearly free, and later ones are not."""
    return max(0.068 + 0.0013 * rows, 0.012 + 0.0084 * rows)


def draft_seconds(rows):
    return max(0.0034 + 0.0002 * rows, 0.003 + 0.0007 * rows)


def made_up_outputs(plan, table, samples):
    """These samples and the prompts' own tokens, each with logprob -1 and ids 0, 1… as its best."""
    rows = np.concatenate((plan.sampled, plan.scored))
    next_ids = table.tables.tokens[plan.slots[rows], plan.positions[rows] + 1]
    ids = np.array([*samples, *next_ids[len(samples) :]])
    top_ids = np.tile(np.arange(plan.alternatives.max(initial=0)), (len(ids), 1))
    logprobs = np.full((len(ids), 1 + top_ids.shape[1]), -1, np.float32)
    return Outputs(Scores.of(ids, logprobs[:, 0], 1, top_ids, logprobs[:, 1:]), next_ids)


class _Executor:
    max_rows, max_length, is_recurrent = 256, 8192, False

    def __init__(self, launch, collect):
        self._launch, self._collect = launch, collect

    def launch(self, plan):
        self._plan = plan
        self._launch(plan)

    def sample(self, masks):
        assert not masks

    def collect(self):
        return self._collect(self._plan)


class Simulation:
    def __init__(self, policy, with_draft=True):
        self.now, self.draft_rows, self.longest_run = 0.0, 0, 0
        limits = Limits(10**6, (), 8192, 0, 0)
        scheduler = Scheduler(SlotLayout(SLOTS, limits), 4096, 256, prefix_cache=False)
        self._table, self._scripts = scheduler.table, {}
        draft = _Executor(self._launch_draft, self._guesses)
        drafter = Drafter(draft, self._table, scheduler.pool, False) if with_draft else None
        speculator = policy and Speculator(scheduler, policy, drafter, False)
        target = _Executor(self._launch_target, self._samples)
        self._engine = Engine(limits, scheduler, target, speculator, None, False)

    def seconds_for(self, scripts):
        """To answer all of them, sent together."""
        self._scripts, started = {str(n): script for n, script in enumerate(scripts)}, self.now
        requests = [
            Request(
                tuple(script.prompt),
                max_tokens=len(script.answer),
                cache_salt=name,
                prediction_ids=script.prediction,
            )
            for name, script in self._scripts.items()
        ]
        with mock.patch("time.perf_counter", self._clock):
            answers = run(self._engine, requests)
        assert [answer.ids for answer in answers] == [script.answer for script in scripts]
        return self.now - started

    def _clock(self):
        return self.now

    def _launch_target(self, plan):
        self.now += target_seconds(len(plan.slots))
        samples = np.bincount(plan.slots[plan.sampled], minlength=1)
        self.longest_run = max(self.longest_run, samples.max() - 1)

    def _launch_draft(self, plan):
        self.now += draft_seconds(len(plan.slots))
        self.draft_rows += len(plan.slots)

    def _samples(self, plan):
        samples = [script.answer[at] for script, at in self._places(plan)]
        return made_up_outputs(plan, self._table, samples)

    def _guesses(self, plan):
        guesses = [script.guesses[at] for script, at in self._places(plan)]
        return np.array([it[0] for it in guesses], int), np.array([it[1] for it in guesses])

    def _places(self, plan):
        """For each sampled row, its script and the place in that script's answer."""
        for row in plan.sampled:
            sequence = self._table.sequences[plan.slots[row]]
            at = plan.positions[row] + 1 - sequence.prompt_length
            yield self._scripts[sequence.request.cache_salt], at
