"""Head norms, rotary embedding and the store into the cache: [page][head][entry][dimension]."""

import triton
import triton.language as tl

from lockstep_generator.data import slots as layout
from lockstep_generator.kernels.cuda.language import INFINITY, Block, Pointer, Scalar
from lockstep_generator.kernels.cuda.split_kv import list_work

PAGE_SIZE = tl.constexpr(layout.PAGE_SIZE)


@triton.jit
def entry_offset(
    page: Block, head: Block, position: Block, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr
) -> Block:
    """In 64 bits, as one layer's keys can pass 2³¹ elements."""
    return ((page.to(tl.int64) * KV_HEADS + head) * PAGE_SIZE + position % PAGE_SIZE) * HEAD_DIM


@triton.jit
def _halves(first: Block, wanted: Block, apart: Block) -> tuple[Block, Block]:
    a = tl.load(first, mask=wanted, other=0.0).to(tl.float32)
    return a, tl.load(first + apart, mask=wanted, other=0.0).to(tl.float32)


@triton.jit
def _store_halves(first: Block, a: Block, b: Block, wanted: Block, apart: Block) -> None:
    tl.store(first, a.to(first.dtype.element_ty), mask=wanted)
    tl.store(first + apart, b.to(first.dtype.element_ty), mask=wanted)


@triton.jit
def _normalized(
    a: Block,
    b: Block,
    weights: Block,
    wanted: Block,
    epsilon: Scalar,
    apart: Block,
    HALF: tl.constexpr,
) -> tuple[Block, Block]:
    """The RMS norm of each head, [heads, dimensions] in two halves."""
    squares = tl.sum(a * a + b * b, axis=1)[:, None]
    scale = 1.0 / tl.sqrt_rn(squares / (2 * HALF) + epsilon)
    weight_a, weight_b = _halves(weights, wanted, apart)
    return a * scale * weight_a, b * scale * weight_b


@triton.jit(
    do_not_specialize=["slots", "positions", "pages_stride", "window", "programs", "partial_rows"]
)
def rotate_and_store(
    qkv: Pointer,
    qkv_stride: Scalar,
    slots: Pointer,
    positions: Pointer,
    pages: Pointer,
    pages_stride: Scalar,
    keys: Pointer,
    values: Pointer,
    window: Scalar,  # This and the next three are for `list_work`.
    work: tl.tuple,
    programs: Scalar,
    partial_rows: Scalar,
    rotary: Pointer,
    norms: Pointer,  # [2, HEAD_DIM], or None.
    epsilon: Scalar,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,  # This and the next two are the sizes above, up to a power of two.
    HEAD_BLOCK: tl.constexpr,
    KV_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,  # In a tile of attention.
    PAIRS: tl.constexpr,  # Of a head's first dimensions, which are rotated.
) -> None:
    """A program has one row, whose queries it rotates in place.

    The grid is [1 + rows]: the first program lists attention's work, which saves a launch a layer.
    """
    HALF: tl.constexpr = HEAD_DIM // 2
    row, rows = tl.program_id(0).to(tl.int64) - 1, tl.num_programs(0) - 1
    if row < 0:
        list_work(slots, positions, rows, window, work, programs, partial_rows, QUERIES // GROUP)
        return
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row)
    if slot < 0:
        return
    d = tl.arange(0, DIMS // 2)[None, :]
    cos, sin = _halves(rotary + position.to(tl.int64) * (2 * PAIRS) + d, d < PAIRS, PAIRS)
    if PAIRS == HALF:
        first, apart = d, HALF
    else:  # The other dimensions are paired off too, and turn by an angle of zero.
        first, apart = tl.where(d < PAIRS, d, d + PAIRS), tl.where(d < PAIRS, PAIRS, HALF - PAIRS)
        cos = tl.where(d < PAIRS, cos, 1.0)
    x = qkv + row * qkv_stride + first

    head = tl.arange(0, HEAD_BLOCK)[:, None]
    queries, is_query = x + head * HEAD_DIM, (head < KV_HEADS * GROUP) & (d < HALF)
    qa, qb = _halves(queries, is_query, apart)
    kv_head = tl.arange(0, KV_BLOCK)[:, None]
    key, is_key = x + (KV_HEADS * GROUP + kv_head) * HEAD_DIM, (kv_head < KV_HEADS) & (d < HALF)
    ka, kb = _halves(key, is_key, apart)
    va, vb = _halves(key + KV_HEADS * HEAD_DIM, is_key, apart)
    if norms is not None:
        qa, qb = _normalized(qa, qb, norms + first, d < HALF, epsilon, apart, HALF)
        ka, kb = _normalized(ka, kb, norms + HEAD_DIM + first, d < HALF, epsilon, apart, HALF)
    page = tl.load(pages + slot * pages_stride + position // PAGE_SIZE)
    tl.debug_barrier()  # Several threads may read a query that one of them overwrites.
    _store_halves(queries, qa * cos - qb * sin, qb * cos + qa * sin, is_query, apart)

    # Attention hides a value from earlier rows by a weight of zero, and 0 × NaN is NaN. So a value
    # that is not finite is stored as zero and spoils its key, whose score can be masked.
    finite = (tl.abs(va) < INFINITY) & (tl.abs(vb) < INFINITY)
    ka = tl.where(finite, ka, float("nan"))
    entry = entry_offset(page, kv_head, position, KV_HEADS, HEAD_DIM) + first
    _store_halves(keys + entry, ka * cos - kb * sin, kb * cos + ka * sin, is_key, apart)
    _store_halves(
        values + entry, tl.where(finite, va, 0.0), tl.where(finite, vb, 0.0), is_key, apart
    )
