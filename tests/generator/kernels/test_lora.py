"""On every backend, a row's bits depend on its own adapter alone, and agree with torch."""

import pytest
import torch
from torch.nn.functional import silu

from lockstep_generator.data.request import Request
from lockstep_generator.kernels.interface import Rows
from lockstep_generator.kernels.lora import Lora, LoraLimits, embedding_stack
from lockstep_generator.kernels.sources import Dense, dequantized
from tests.support import kernels as call
from tests.support.kernels import assert_same_bits, randn
from tests.support.quantized import random_source

DTYPE, INPUTS = torch.bfloat16, 1100
WIDTHS = {"fused": [70, 22, 22], "gated": [57, 57], "added": [114]}
# By adapter, each part's rank. 0 leaves that part alone.
RANKS = {1: (16, 16, 16), 2: (3, 0, 37), 3: (0, 8, 1)}
ADAPTERS = [0, 1, 2, 3, *[2] * 9, 0, 0, *[1] * 21, 3, 1, 0, 2]


def factors(adapter, part, outputs, inputs=INPUTS):
    rank, seed = RANKS[adapter][part], 10 * adapter + part
    a, b = randn(rank, inputs, seed=seed) / inputs**0.5, randn(outputs, rank, seed=seed + 5) / 4
    return a.to(DTYPE).float(), b.to(DTYPE).float()


def spoil(stack):
    """No kernel may let through what no adapter has written."""
    stack.a.fill_(torch.nan)
    stack.b.fill_(torch.nan)
    return stack


class Projection:
    """A matrix with those adapters, which lie at the `places` given for them."""

    def __init__(self, kernels, kind, form="dense", places=(0, 1, 2, 3), most_rank=37):
        self.kernels, self.kind, self.places, widths = kernels, kind, places, WIDTHS[kind]
        sources = [
            Dense((randn(outputs, INPUTS, seed=seed) / 32).to(DTYPE))
            if form == "dense"
            else random_source(form, outputs, INPUTS, seed)
            for seed, outputs in enumerate(widths if kind == "gated" else [sum(widths)])
        ]
        self.weight = torch.cat([dequantized(it) for it in sources]).double()
        self.matrix = kernels.pack(sources[-1], gate=sources[0] if kind == "gated" else None)
        limits = LoraLimits(max(places), most_rank)
        self.stack = spoil(kernels.new_lora(self.matrix, widths, limits, DTYPE))
        for adapter, ranks in RANKS.items():
            for part, outputs in enumerate(widths):
                if ranks[part]:
                    self.stack.write(places[adapter], part, *factors(adapter, part, outputs))

    def __call__(self, x, adapters):
        kernels, add, lora = self.kernels, self.kind == "added", None
        if adapters is not None:
            lora = Lora(self.stack, call.integers(kernels, [self.places[it] for it in adapters]))
        ones = torch.ones(len(x), self.matrix.outputs)
        out = call.put(kernels, ones, torch.float32 if add else DTYPE)
        kernels.linear(call.put(kernels, x, DTYPE), self.matrix, out, add=add, lora=lora)
        return out.cpu().float()

    def by_torch(self, x, adapters):
        weights = {0: self.weight}
        for adapter in RANKS:
            pairs = (factors(adapter, *it) for it in enumerate(WIDTHS[self.kind]))
            weights[adapter] = self.weight + torch.cat([b @ a for a, b in pairs])
        sums = torch.stack(
            [weights[it] @ row for it, row in zip(adapters, x.double(), strict=True)]
        )
        if self.kind == "gated":
            gate, up = sums.chunk(2, dim=1)
            return silu(gate) * up
        return sums + (self.kind == "added")


@pytest.fixture(scope="module")
def x():
    return randn(len(ADAPTERS), INPUTS).to(DTYPE).float()


@pytest.mark.parametrize(
    ("kind", "form"),
    [*((kind, "dense") for kind in WIDTHS), ("fused", "q4_0"), ("gated", "gptq_act_order")],
)
def test_linear(kernels_by_threads, x, kind, form):
    projection = Projection(kernels_by_threads[2], kind, form)
    whole, expected = projection(x, ADAPTERS), projection.by_torch(x, ADAPTERS)
    is_exact = form == "dense" and projection.stack.a.dtype == torch.float32
    assert (whole - expected).norm() < (1e-5 if is_exact else 2e-2) * expected.norm()

    is_base = torch.tensor(ADAPTERS) == 0
    assert_same_bits(whole[is_base], projection(x, None)[is_base])

    elsewhere = Projection(kernels_by_threads[3], kind, form, (0, 5, 1, 4), most_rank=80)
    for rows in (slice(1, 2), slice(2, 3), slice(5, 10), slice(3, 22), slice(-4, None)):
        assert_same_bits(elsewhere(x[rows], ADAPTERS[rows]), whole[rows])


def test_a_row_of_nan_spoils_no_other(kernels, x):
    projection, spoiled = Projection(kernels, "fused"), x[:9].clone()
    spoiled[5] = torch.nan
    others = torch.arange(9) != 5
    results = (projection(it, ADAPTERS[:9])[others] for it in (x[:9], spoiled))
    assert_same_bits(*results)


def test_a_graph_follows_the_rows_adapters_and_what_is_written_later(kernels, x):
    projection = Projection(kernels, "gated")
    adapters, inputs = call.integers(kernels, [0] * 3), call.put(kernels, x[:3], DTYPE)
    out, lora = call.blank(kernels, 3, 57, DTYPE), Lora(projection.stack, adapters)
    replay = kernels.capture(lambda: kernels.linear(inputs, projection.matrix, out, lora=lora))
    expected = projection(x[:3], [0, 1, 1])

    projection.stack.clear(2)
    for part in range(2):
        projection.stack.write(3, part, *factors(1, part, 57))
    adapters.copy_(torch.tensor([2, 3, 1]))
    replay()
    assert_same_bits(out.cpu().float(), expected)


@pytest.mark.parametrize("by_position", [False, True])
def test_embed_lora(kernels, by_position):
    ids, adapters, entries, width = (7, 3, 9, 0, 8), [1, 0, 2, 2, 2], 9, 50
    stack = spoil(embedding_stack(LoraLimits(2, 16), entries, width, kernels.device))
    tables = {0: torch.zeros(entries + 1, width)}
    for adapter in (1, 2):
        a, b = factors(adapter, 0, width, entries)
        stack.write(adapter, 0, a, b)
        tables[adapter] = torch.cat([(b @ a).T, torch.zeros(1, width)])  # Id 9 is past the table.
    slots = call.filled_slots(kernels, [Request(ids)], 10)

    def embed(positions):
        rows = Rows(call.integers(kernels, [0] * len(positions)), call.integers(kernels, positions))
        out = call.put(kernels, torch.ones(len(positions), width), torch.float32)
        lora = Lora(stack, call.integers(kernels, [adapters[it] for it in positions]))
        kernels.embed_lora(lora, slots, rows, out, by_position)
        return out.cpu()

    whole = embed(range(5))
    expected = [tables[it][at if by_position else ids[at]] for at, it in enumerate(adapters)]
    torch.testing.assert_close(whole, 1 + torch.stack(expected))
    assert_same_bits(embed([3]), whole[3:4])
