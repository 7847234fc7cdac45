"""Trials of LoRA's kernels, on batches that mix two adapters and the base model."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from lockstep_generator.kernels.lora import Lora, LoraLimits, LoraStack, embedding_stack
from lockstep_generator.startup.self_test.inputs import Inputs
from lockstep_generator.startup.self_test.matmul import Matmul, batch_sizes, matmuls
from lockstep_generator.startup.self_test.trial import FEW, Trial

_RANKS = {1: 5, 2: 20}  # By adapter.
_LIMITS = LoraLimits(len(_RANKS), max(_RANKS.values()))
_PATTERN = (1, 2, 0, 2, 2, 2, 2, 1, 1, 1, 1, 0)  # The rows' adapters, from the last row back.


def lora(make: Inputs) -> Iterator[Trial]:
    """The shrink, and each matmul with the expand in it."""
    if make.takes_adapters:
        yield from (_matmul_trial(make, call) for call in matmuls(make))


def embed_lora(make: Inputs) -> Iterator[Trial]:
    if make.takes_adapters:
        yield _embedding_trial(make, by_position=False)
        if make.config.embedding.positions:
            yield _embedding_trial(make, by_position=True)


def _matmul_trial(make: Inputs, call: Matmul) -> Trial:
    kernels, (variant, x, matrix, out, sums, bias) = make.kernels, call
    widths = [variant.outputs] * (1 + variant.gated)
    if not (variant.gated or variant.float32 or variant.activation):  # As qkv is fused.
        widths = [variant.outputs - 32, 16, 16]
    stack = kernels.new_lora(matrix, widths, _LIMITS, make.dtype)
    adapters, for_rows = _batch(make, stack, len(x))
    deltas = _fill(make, stack, widths, x.cpu().double(), adapters)

    without = make.activations(out, torch.float32 if variant.float32 else None)
    kernels.linear(x, matrix, without, add=variant.add)
    return Trial(
        lambda at: kernels.linear(x[at], matrix, out[at], add=variant.add, lora=for_rows(at)),
        [out],
        [variant.finished(sums + deltas, bias)],
        suffixes=batch_sizes(make)[:-1],
        base_rows=(adapters == 0, without.cpu()),
    )


def _embedding_trial(make: Inputs, by_position: bool) -> Trial:
    """In the trials' sequence, each token's id is its position."""
    kernels, width, slots, rows = (
        make.kernels,
        make.config.hidden_size,
        make.slots(),
        make.rows(FEW),
    )
    stack = embedding_stack(_LIMITS, 16, width, kernels.device)
    adapters, for_rows = _batch(make, stack, FEW)
    deltas = _fill(make, stack, [width], torch.eye(FEW, 16, dtype=torch.float64), adapters)
    out = make.activations(torch.ones(FEW, width), torch.float32)
    return Trial(
        lambda at: kernels.embed_lora(for_rows(at), slots, rows[at], out[at], by_position),
        [out],
        [1 + deltas],
    )


def _batch(make: Inputs, stack: LoraStack, rows: int) -> tuple[Tensor, Callable[[slice], Lora]]:
    """Each row's adapter, and what picks those of some rows on the device, as a decoder does."""
    pattern = [_PATTERN[row % len(_PATTERN)] for row in reversed(range(rows))]
    table, picks, picked = (make.integers(it) for it in (pattern, range(rows), [0] * rows))

    def for_rows(at: slice) -> Lora:
        own = picked[: len(picks[at])]
        make.kernels.pick(table[:, None], picks[at], own[:, None])
        return Lora(stack, own)

    return torch.tensor(pattern), for_rows


def _fill(make: Inputs, stack: LoraStack, widths: list[int], x: Tensor, adapters: Tensor) -> Tensor:
    """Write random adapters into the stack, and return what they add to the sums."""
    deltas = x.new_zeros(len(x), sum(widths))
    for index, rank in _RANKS.items():
        for part, columns in enumerate(deltas.split_with_sizes(widths, dim=1)):
            a = make.random(rank, stack.inputs) / stack.inputs**0.5
            b = make.random(widths[part], rank) / (2 * rank**0.5)
            stack.write(index, part, a.float(), b.float())
            columns += (adapters == index)[:, None] * (x @ a.double().T @ b.double().T)
    return deltas
