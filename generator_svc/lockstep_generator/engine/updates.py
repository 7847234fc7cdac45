"""Turns a committed step's arrays into an update for each sequence."""

import numpy as np

from lockstep_generator.data.request import Token
from lockstep_generator.scheduling.sequence import Sequence, Update
from lockstep_generator.scheduling.step import Commit


def updates_of(commit: Commit) -> list[Update]:
    step, (counts, scores, guessed) = commit.step, commit.accepted
    alternatives = step.alternatives.repeat(counts).tolist()
    tokens, ends = scores.tokens(alternatives, guessed.tolist()), counts.cumsum()
    # Guesses past the sequence's end had nothing to be checked against.
    checked = np.where(commit.finished, np.minimum(step.guesses, counts), step.guesses)
    kept = np.bincount(np.arange(len(counts)).repeat(counts)[guessed], minlength=len(counts))

    updates = []
    columns = commit.live, commit.failed, commit.finished, ends - counts, ends, checked, kept
    for sequence, live, failed, finished, start, end, guesses, kept_guesses in zip(
        step.sequences, *(column.tolist() for column in columns), strict=True
    ):
        if live and failed:
            updates.append(Update(sequence, error=sequence.error))
        elif live:
            sequence.guesses += guesses
            sequence.kept_guesses += kept_guesses
            update = Update(sequence, sequence.scores_to_send(), tokens[start:end])
            if scores.experts is not None and not sequence.request.return_routed_experts:
                update.tokens = [token._replace(experts=None) for token in update.tokens]
            if sequence.prediction and update.tokens:
                update.tokens = _mark_predicted(sequence, update.tokens)
            if finished:
                update.finish_reason = sequence.finish_reason
            if sequence.reported_weights != sequence.weights and (update.scores or update.tokens):
                sequence.reported_weights = sequence.weights
                update.fingerprint = sequence.fingerprint
            updates.append(update)
    return updates


def _mark_predicted(sequence: Sequence, newest: list[Token]) -> list[Token]:
    marks = sequence.aligned_prediction().predicted[-len(newest) :]
    return [token._replace(predicted=mark) for token, mark in zip(newest, marks, strict=True)]
