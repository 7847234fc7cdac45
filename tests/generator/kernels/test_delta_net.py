"""A row's bits depend on its sequence alone: not on chunks, neighbours or guesses that missed."""

import random

import pytest
import torch

from benchmarks.shapes import SHAPES
from lockstep_generator.data.request import Request
from lockstep_generator.data.slots import MOST_RECURRENT_GUESSES
from lockstep_generator.kernels.interface import Rows
from lockstep_generator.kernels.recurrence import DeltaWeights
from lockstep_generator.models.blocks.delta_net import DeltaNetConfig
from lockstep_generator.startup.self_test.delta_net import by_torch, random_weights
from lockstep_generator.startup.self_test.inputs import Inputs
from tests.support.kernels import assert_same_bits, blank, filled_slots, integers, put

LENGTH = 40


class Layer:
    """Two slots, whose states begin as NaN."""

    def __init__(self, kernels, config, dtype):
        self.kernels, self.shape, self.dtype = kernels, config.shape(), dtype
        self.make = Inputs(kernels, SHAPES["toy"], dtype)
        self.weights = random_weights(self.make, config)
        self.slots = filled_slots(kernels, [Request((0,))] * 2, 10)
        self.states = torch.full((2, self.shape.state_words), torch.nan, device=kernels.device)

    def rows(self, count):
        return self.make.random(count, sum(self.shape.widths))

    def __call__(self, *parts):
        """Each part is (slot, first position, known tokens, projections)."""
        kernels, slots, positions = self.kernels, [], []
        for slot, start, known, x in parts:
            self.slots.known[slot] = known
            slots, positions = slots + [slot] * len(x), [*positions, *range(start, start + len(x))]
        rows = Rows(integers(kernels, slots), integers(kernels, positions))
        x = put(kernels, torch.cat([part[3] for part in parts]), self.dtype)
        out = blank(kernels, len(x), self.shape.widths[2], self.dtype)
        weights = DeltaWeights(*(it.to(kernels.device) for it in self.weights))
        kernels.delta_net(x, self.shape, weights, 1e-5, self.states, self.slots, rows, out)
        return out.cpu().float().split([len(part[3]) for part in parts])


@pytest.mark.parametrize(
    "config", [DeltaNetConfig(2, 4, 18, 22, 4), DeltaNetConfig(1, 1, 128, 128, 2)], ids=str
)
def test_agrees_with_torch(kernels, config):
    layer = Layer(kernels, config, torch.float32)
    x = layer.rows(20)
    expected = by_torch(x, layer.shape, layer.weights, 1e-5)
    torch.testing.assert_close(layer((0, 0, 20, x))[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(2))
def test_chunks_neighbours_and_missed_guesses_move_no_bit(kernels, seed):
    rng, layer = (
        random.Random(seed),
        Layer(kernels, DeltaNetConfig(1, 2, 18, 22, 4), torch.bfloat16),
    )
    x = layer.rows(LENGTH)
    (expected,) = layer((0, 0, LENGTH, x))
    computed = 0
    while computed < LENGTH:
        known = min(computed + rng.choice([1, 1, 2, 19]), LENGTH)
        guesses = rng.choice([0, 3, MOST_RECURRENT_GUESSES])
        kept = min(known + rng.choice([0, min(guesses, 2), guesses]), LENGTH)
        missed = layer.rows(known + guesses - kept) * torch.nan
        own = 1, computed, known, torch.cat([x[computed:kept], missed])
        out = layer((0, 0, 1, layer.rows(1)), own)[1]
        assert_same_bits(out[: kept - computed], expected[computed:kept])
        computed = kept
