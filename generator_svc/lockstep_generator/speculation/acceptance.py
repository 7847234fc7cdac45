"""The acceptance rule: a guess is kept when it equals the target's own sample.

So a step adds the target's samples up to the first that no guess foresaw (the correction, or after
the last guess the bonus token), or up to a stop token. They are what plain decoding would give.
"""

import numpy as np

from lockstep_generator.data.plan import Outputs, concat_ranges
from lockstep_generator.data.slots import Array
from lockstep_generator.scheduling.step import Accepted, Step


def accept(step: Step, outputs: Outputs, is_stop: Array) -> Accepted:
    """`is_stop` is [slots, vocabulary]."""
    counts = step.sample_counts
    total = int(counts.sum())
    samples = outputs.scores[:total]
    if not step.guesses.any():
        return Accepted(counts, samples, np.zeros(total, bool))

    firsts = counts.cumsum() - counts
    has_guess = concat_ranges(0, counts) < step.guesses.repeat(counts)
    guessed = has_guess & (samples.ids == outputs.next_ids[:total])
    goes_on = guessed & ~is_stop[step.slots.repeat(counts), samples.ids]
    # A chunk's last sample has no guess, so each chunk finds an end among its own.
    ends = (~goes_on).nonzero()[0]
    counts[step.does_sample] = (
        ends[ends.searchsorted(firsts[step.does_sample])] + 1 - firsts[step.does_sample]
    )
    kept = concat_ranges(firsts, counts)
    return Accepted(counts, samples[kept], guessed[kept])
