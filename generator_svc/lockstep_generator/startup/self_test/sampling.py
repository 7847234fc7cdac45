"""Trials of the kernels that choose, store and score tokens."""

from collections.abc import Iterator

import torch

from lockstep_generator.data.slots import PADDING
from lockstep_generator.kernels.interface import Scores
from lockstep_generator.startup.self_test.inputs import Inputs
from lockstep_generator.startup.self_test.trial import FEW, Trial


def sample(make: Inputs) -> Iterator[Trial]:
    """Greedy; with top-k and top-p; and with a padding row. Each is run before the next is made."""
    slots, rows, values = make.slots(), make.rows(FEW), make.logits()
    logits, ids = make.activations(values, torch.float32), make.integers(range(FEW))
    margins = logits.new_zeros(FEW)

    def run(at: slice) -> None:
        make.kernels.sample(logits[at], slots, rows[at], ids[at], margins[at])

    yield Trial(run, [ids, margins], [values.argmax(1)])

    slots.temperature[0], slots.top_k[0], slots.top_p[0] = 0.5, FEW, 0.9
    slots.keep_processed[0] = 1
    z = (values - values.amax(1, keepdim=True)) / 0.5
    best = z.topk(FEW).values
    last = best.gather(1, (best.softmax(1).cumsum(1) < 0.9).sum(1, keepdim=True))
    yield Trial(run, [logits, ids, margins], [z.masked_fill(z < last, -torch.inf)])

    logits.copy_(values)
    rows.slots[-1], ids[-1], margins[-1] = PADDING, -1, -1.0  # No sampled row could get these.
    yield Trial(run, [logits, ids, margins], [], padding=1)


def append(make: Inputs) -> Iterator[Trial]:
    slots, rows, ids = make.slots(), make.rows(FEW), make.integers(range(FEW)[::-1])
    following = slots.tokens[0, 1 : FEW + 1]
    yield Trial(lambda at: make.kernels.append(ids[at], slots, rows[at]), [following], [ids.cpu()])


def next_ids(make: Inputs) -> Iterator[Trial]:
    slots, rows, ids = make.slots(), make.rows(FEW), make.integers([0] * FEW)
    expected = torch.arange(1, FEW + 1)
    yield Trial(lambda at: make.kernels.next_ids(slots, rows[at], ids[at]), [ids], [expected])


def scale_prompt_logits(make: Inputs) -> Iterator[Trial]:
    kernels, slots, rows, values = make.kernels, make.slots(), make.rows(FEW), make.logits()
    logits = make.activations(values, torch.float32)
    slots.prompt_temperature[0] = 0.5
    scaled = (values - values.amax(1, keepdim=True)) / 0.5
    yield Trial(
        lambda at: kernels.scale_prompt_logits(logits[at], slots, rows[at]), [logits], [scaled]
    )


def score(make: Inputs) -> Iterator[Trial]:
    values = make.logits()
    best, best_ids = values.double().log_softmax(1).topk(FEW)
    logits, ids = make.activations(values, torch.float32), make.integers(best_ids[:, 1].tolist())
    counts = make.integers([FEW] * FEW)
    out = [
        *(logits.new_zeros(FEW), torch.zeros_like(ids)),
        *(ids.new_zeros(FEW, FEW), logits.new_zeros(FEW, FEW)),
    ]

    def run(at: slice) -> None:
        make.kernels.score(logits[at], ids[at], counts[at], Scores(*(it[at] for it in out)))

    yield Trial(run, out, [best[:, 1], torch.full([FEW], 2), best_ids, best], tolerance=1e-4)
