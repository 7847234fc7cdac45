"""What the shared suites are too small to reach: long contexts, and the choice to split a tile."""

import random
from collections import defaultdict

import pytest
import torch

from lockstep_generator.data.slots import PADDING, PAGE_SIZE
from tests.support import kernels as call
from tests.support.kernels import assert_same_bits, randn

HALF = torch.float16
WHOLE, ROUND = -1, 16 * 256  # After a round of chunks, each split comes to its second.


@pytest.fixture
def split_kv(kernels):
    """Triton must not be imported before `kernels` has chosen the interpreter."""
    from lockstep_generator.kernels.cuda import split_kv

    return split_kv


def listed(work):
    """For each tile, as its first and last rows: its splits, and its first partial row."""
    tiles = defaultdict(list)
    for first, last, split, partial_row in work.items[: int(work.counts[0])].tolist():
        tiles[first, last].append((split, partial_row))
    return tiles


class Sequences:
    """Each (start, rows) has a slot, with what its rows can see of the earlier positions cached."""

    def __init__(self, kernels, shape, window, spans):
        heads, kv_heads, head_dim = shape
        length = PAGE_SIZE * (max(map(sum, spans)) // PAGE_SIZE + 1)
        self.attention = call.Attention(
            kernels, HALF, *shape, slots=len(spans), window=window, length=length
        )
        unrotated = torch.tensor([1.0, 0.0]).repeat_interleave(head_dim // 2)
        self.attention.rotary = unrotated.repeat(length, 1)
        self.parts, self.expected = [], []
        for slot, (start, rows) in enumerate(spans):
            q = randn(rows, heads, head_dim, seed=slot).to(HALF) * 2  # So that few keys matter.
            k, v = randn(2, start + rows, kv_heads, head_dim, seed=100 + slot).to(HALF)
            self.parts.append((slot, start, torch.cat([q, k[start:], v[start:]], 1).flatten(1)))
            q, k, v = (x.to(kernels.device) for x in (q, k, v))
            # The rest stays NaN.
            at = torch.arange(max(0, start - (window or start)), start, device=kernels.device)
            pages = self.attention.slots.pages[slot][at // PAGE_SIZE]
            self.attention.cache.keys[pages, :, at % PAGE_SIZE] = k[at]
            self.attention.cache.values[pages, :, at % PAGE_SIZE] = v[at]
            self.expected.append(_attended(q, k, v, window or length).cpu())


def _attended(q, k, v, window):
    rows, start = len(q), len(k) - len(q)
    q = q.double().view(rows, k.shape[1], -1, k.shape[2])
    scores = torch.einsum("rhgd,khd->hgrk", q, k.double()) * k.shape[2] ** -0.5
    seen = torch.ones(rows, len(k), dtype=torch.bool, device=q.device)
    scores.masked_fill_(~seen.tril(start).triu(start + 1 - window), -torch.inf)
    return torch.einsum("hgrk,khd->rhgd", scores.softmax(-1), v.double()).flatten(1)


@pytest.mark.parametrize(
    ("real", "small", "window"),
    [
        ((32, 8, 128), (4, 1, 128), None),
        ((28, 4, 128), (7, 1, 16), None),  # Tiles of 9 rows straddle chunks.
        ((8, 4, 256), (2, 1, 256), 700),
    ],
    ids=["heads of 128", "groups of 7", "heads of 256 in a window"],
)
def test_long_sequences_beside_a_prefill_chunk_have_the_same_bits_split_or_whole(
    kernels, on_gpu, unsettled, split_kv, monkeypatch, real, small, window
):
    shape, longest = (real, 8 * ROUND + 470) if on_gpu else (small, ROUND + 470)
    spans = (200, 600 if on_gpu else 70), (longest, 1), (ROUND - 2, 5), (3, 1)
    sequences = Sequences(kernels, shape, window, spans)
    attention, parts = sequences.attention, sequences.parts

    def splits_of_row(row):
        rows = sum(count for _, count in spans)
        work, _ = split_kv.allocate(kernels._scratch, rows, shape[0], shape[2])
        (items,) = (it for (first, last), it in listed(work).items() if first <= row <= last)
        return [split for split, _ in items]

    together, long_row = attention(*parts), spans[0][1]
    assert (splits_of_row(0), splits_of_row(long_row)) == ([WHOLE], list(range(16)))
    for actual, expected in zip(together, sequences.expected, strict=True):
        torch.testing.assert_close(actual.double(), expected, atol=3e-3, rtol=2e-3)
    for backwards in unsettled(lambda: attention(*parts[::-1])):
        assert_same_bits(torch.cat(backwards[::-1]), torch.cat(together))

    # The chunk's last row is in a whole tile above, and split when it is alone.
    (alone,) = attention((0, sum(spans[0]) - 1, parts[0][2][-1:]))
    assert_same_bits(alone, together[0][-1:])

    monkeypatch.setattr(split_kv, "PROGRAMS", 1)  # No tile is longer than this one's share.
    assert_same_bits(torch.cat(attention(*parts)), torch.cat(together))
    assert splits_of_row(long_row) == [WHOLE]


def plan(kernels, split_kv, spans, padding=0, window=2**30):
    """The work for Llama-3.1-8B, whose tiles have 16 rows, and its room in partial rows."""
    slots = [slot for slot, (_, rows) in enumerate(spans) for _ in range(rows)]
    positions = [start + row for start, rows in spans for row in range(rows)]
    rows = [call.integers(kernels, it + [PADDING] * padding) for it in (slots, positions)]
    kernels._scratch[: 2**20].fill_(0x7F)
    work, partials = split_kv.allocate(kernels._scratch, len(rows[0]), 32, 128)
    room = len(partials.rows)
    kernels._launch(split_kv.list_work, (1,), *rows, len(rows[0]), window, work, 128, room, ROWS=16)
    return listed(work), int(work.counts[1]), room


@pytest.mark.parametrize(
    "others", [[(0, 2047)], [(5000, 512)], [(300, 1)] * 255, [(900, 5)] * 255], ids=len
)
def test_a_long_sequence_is_split_wherever_it_stands_in_a_large_batch(kernels, split_kv, others):
    rows = sum(count for _, count in others)
    for spans, row in (([*others, (32000, 1)], rows), ([(32000, 1), *others], 0)):
        tiles, _, _ = plan(kernels, split_kv, spans)
        assert [split for split, _ in tiles.pop((row, row))] == list(range(16))
        assert {split for items in tiles.values() for split, _ in items} == {WHOLE}


@pytest.mark.parametrize("seed", range(12))
def test_every_row_is_listed_once_and_the_partial_rows_suffice(kernels, split_kv, seed):
    rng = random.Random(seed)
    heights, longest = rng.choice([[1], [1, 5], [1, 16, 70]]), rng.choice([300, 9000, 2**20])
    count = rng.choice([1, 7, 40, 300])
    spans = [(rng.randrange(longest), rng.choice(heights)) for _ in range(count)]
    positions = [start + row for start, rows in spans for row in range(rows)]
    tiles, used, room = plan(kernels, split_kv, spans, rng.randrange(3), rng.choice([700, 2**30]))

    rows = [row for first, last in tiles for row in range(first, last + 1)]
    assert rows == list(range(len(positions)))
    partial_rows = []
    for (first, last), items in tiles.items():
        assert positions[last] - positions[first] == last - first
        assert positions[last] // 16 == positions[first] // 16
        splits, (partial_row, *_) = zip(*items, strict=True)
        if splits != (WHOLE,):
            assert splits == tuple(range(min(positions[last] // 256 + 1, 16)))
            partial_rows += range(partial_row, partial_row + last - first + 1)
    assert partial_rows == list(range(used))
    assert used <= room


def test_equal_tiles_may_fill_the_partial_rows_and_no_more(kernels, split_kv):
    _, used, room = plan(kernels, split_kv, [(8000, 4)] * 64)
    assert used == room == 256
    assert plan(kernels, split_kv, [(8000, 4)] * 65)[1] == 0


def test_a_page_beyond_two_to_the_31_elements(kernels):
    pages = 2**31 // (PAGE_SIZE * 64) + 2
    if kernels.free_memory() < 10 * 2**30:
        pytest.skip("the cache takes 8 GiB of address space")
    qkv, attention = randn(20, 3 * 64), call.Attention(kernels, HALF, 1, 1, 64)
    (near,) = attention((0, 0, qkv))
    attention.cache = kernels.new_cache(pages, 1, 64, HALF)
    attention.slots.pages[0, :2] = call.integers(kernels, [pages - 1, pages - 2])
    assert_same_bits(attention((0, 0, qkv))[0], near)
    assert_same_bits(attention.cache.values[-1, 0].cpu(), qkv[:PAGE_SIZE, 128:].to(HALF))
