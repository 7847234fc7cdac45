"""Guesses from a request's `prediction`. The caller asked for them, so no policy is consulted.

A run is a multiple of the match so far: it grows geometrically while the prediction is right, and
a miss wastes no more than that multiple of what the prediction has already saved.
"""

import numpy as np

from lockstep_generator.data.plan import concat_ranges
from lockstep_generator.data.prediction import RELIABLE_MATCH, Prediction
from lockstep_generator.data.slots import Array
from lockstep_generator.scheduling.scheduler import Scheduler
from lockstep_generator.scheduling.sequence import Sequence
from lockstep_generator.scheduling.step import Step
from lockstep_generator.scheduling.token_budget import share_tokens

# Guesses for each matched token: after a miss, before any, and before any in a recorded answer.
_GROWTH_AFTER_A_MISS, _GROWTH, _GROWTH_WHEN_RECORDED = 1 / 3, 1, 16
_RECORDED_MATCH = 8  # Answers to one prompt often begin with the same few tokens.
# Runs always fill a pass up to so many rows. A smaller one spends most of its time on reading the
# weights, and half as many cost hardly more than one.
_LEAST_ROWS_ON_A_CPU, _LEAST_ROWS_ON_A_GPU = 16, 128


class Predictor:
    def __init__(self, scheduler: Scheduler, on_gpu: bool) -> None:
        self._scheduler, self._table = scheduler, scheduler.table
        self._least_rows = _LEAST_ROWS_ON_A_GPU if on_gpu else _LEAST_ROWS_ON_A_CPU

    def propose(self, step: Step) -> None:
        """Lengthen chunks with the tokens that the step has left, shared fairly by request."""
        table, scheduler = self._table, self._scheduler
        if not (predicts := table.predicts[step.slots]).any():
            return
        if not len(chunks := (predicts & step.is_decoding).nonzero()[0]):
            return
        least = max(0, self._least_rows - step.rows) // len(chunks)
        wanted = np.array([_run_length(step.sequences[chunk], least) for chunk in chunks.tolist()])
        wanted = np.minimum(wanted, scheduler.room_for_guesses(step, chunks))
        if wanted.sum() > (left := scheduler.step_tokens - step.rows):
            wanted = share_tokens(table, step.slots[chunks], wanted, left, by_priority=True)
        chunks, wanted = chunks[wanted > 0], wanted[wanted > 0]
        self._write(step, chunks, scheduler.add_guesses(step, chunks, wanted))

    def _write(self, step: Step, chunks: Array, counts: Array) -> None:
        tokens: list[int] = []
        for chunk, count in zip(chunks.tolist(), counts.tolist(), strict=True):
            tokens += (run := _run(step.sequences[chunk], count))
            step.drop_guesses(chunk, count - len(run))
        counts = step.guesses[chunks]
        positions = concat_ranges(step.ends[chunks], counts)
        self._table.write_tokens(step.slots[chunks].repeat(counts), positions, np.array(tokens))


def _run_length(sequence: Sequence, least: int) -> int:
    prediction = sequence.aligned_prediction()
    if not (prediction.is_on_track or prediction.matched >= RELIABLE_MATCH):
        return 0
    if not (prediction.is_on_track and prediction.matched):
        least //= 2
    growth = _GROWTH_AFTER_A_MISS
    if not prediction.has_missed:
        growth = _GROWTH_WHEN_RECORDED if _is_recorded(sequence, prediction) else _GROWTH
    length = max(least, int(growth * prediction.matched))
    return max(0, min(length, len(prediction.ids) - prediction.position))


def _is_recorded(sequence: Sequence, prediction: Prediction) -> bool:
    """Whether it ends as this request's answer would, and has matched for longer than by chance."""
    fills_the_answer = len(prediction.ids) == sequence.max_length - sequence.prompt_length
    is_whole = fills_the_answer or prediction.ids[-1] in sequence.stop_ids
    return is_whole and prediction.matched >= _RECORDED_MATCH


def _run(sequence: Sequence, count: int) -> list[int]:
    """So many predicted tokens, or up to a stop token or the first that the grammar forbids."""
    prediction, grammar = sequence.aligned_prediction(), sequence.advanced_grammar()
    run: list[int] = []
    for token in prediction.ids[prediction.position : prediction.position + count]:
        if sequence.error or token in sequence.stop_ids:
            break
        if grammar and not (grammar.takes_guesses and grammar.guess(token)):
            break
        run.append(token)
    return run
