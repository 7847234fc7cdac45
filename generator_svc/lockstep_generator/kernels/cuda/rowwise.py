"""The small kernels, which give each row a program."""

import triton
import triton.language as tl

from lockstep_generator.kernels.cuda.language import Pointer, Scalar, sigmoid, soft_capped


@triton.jit(do_not_specialize=["tokens_stride", "slots", "positions", "first_id"])
def embed(
    tokens: Pointer,
    tokens_stride: Scalar,
    slots: Pointer,
    positions: Pointer,
    first_id: Scalar,
    table: Pointer,
    table_stride: Scalar,
    vocab_size: Scalar,
    width: Scalar,
    scale: Scalar,  # Or None.
    learned: Pointer,  # [positions, width], or None.
    out: Pointer,
    out_stride: Scalar,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row)
    token = tl.load(tokens + slot * tokens_stride + position, mask=slot >= 0, other=-1) - first_id
    column = tl.arange(0, BLOCK)
    wanted = (column < width) & (token >= 0) & (token < vocab_size)
    source = table + token.to(tl.int64) * table_stride + column
    values = tl.load(source, mask=wanted, other=0.0).to(tl.float32)
    if scale is not None:
        values *= scale
    if learned is not None:
        source = learned + position.to(tl.int64) * width + column
        values += tl.load(source, mask=wanted, other=0.0)
    tl.store(out + row * out_stride + column, values, mask=column < width)


@triton.jit(do_not_specialize=["picks"])
def pick(
    x: Pointer,
    x_stride: Scalar,
    picks: Pointer,
    width: Scalar,
    out: Pointer,
    out_stride: Scalar,
    BLOCK: tl.constexpr,
) -> None:
    """A padding row gets zeros."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    source, inside = tl.load(picks + row).to(tl.int64), column < width
    values = tl.load(x + source * x_stride + column, mask=inside & (source >= 0), other=0.0)
    tl.store(out + row * out_stride + column, values, mask=inside)


@triton.jit
def norm(
    x: Pointer,
    x_stride: Scalar,
    width: Scalar,
    weight: Pointer,
    bias: Pointer,  # Or None.
    epsilon: Scalar,
    out: Pointer,
    out_stride: Scalar,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Layer norm if there is a bias, else RMS norm."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < width
    values = tl.load(x + row * x_stride + column, mask=inside, other=0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / width, 0.0)
    scale = 1.0 / tl.sqrt_rn(tl.sum(values * values) / width + epsilon)
    normed = values * scale * tl.load(weight + column, mask=inside)
    target = out + row * out_stride + column
    if bias is not None:
        normed += tl.load(bias + column, mask=inside)
    if ADD:
        normed += tl.load(target, mask=inside)
        tl.debug_barrier()  # In a narrow row, several threads read what one of them overwrites.
    tl.store(target, normed.to(out.dtype.element_ty), mask=inside)


@triton.jit
def sigmoid_gate(
    x: Pointer,
    x_stride: Scalar,
    width: Scalar,
    gate: Pointer,
    gate_stride: Scalar,
    ONE_COLUMN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    target, inside = x + row * x_stride + column, column < width
    gates = tl.load(gate + row * gate_stride + (0 if ONE_COLUMN else 1) * column, mask=inside)
    values = tl.load(target, mask=inside).to(tl.float32) * sigmoid(gates.to(tl.float32))
    tl.debug_barrier()  # As in `norm`.
    tl.store(target, values.to(x.dtype.element_ty), mask=inside)


@triton.jit
def soft_cap(x: Pointer, x_stride: Scalar, width: Scalar, cap: Scalar, BLOCK: tl.constexpr) -> None:
    """The grid is [rows, blocks of a row]."""
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    target, inside = x + tl.program_id(0).to(tl.int64) * x_stride + column, column < width
    tl.store(target, soft_capped(tl.load(target, mask=inside), cap), mask=inside)


@triton.jit(do_not_specialize=["ids", "slots", "positions", "tokens_stride"])
def append(
    ids: Pointer, slots: Pointer, positions: Pointer, tokens: Pointer, tokens_stride: Scalar
) -> None:
    row = tl.program_id(0)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row)
    tl.store(tokens + slot * tokens_stride + position + 1, tl.load(ids + row), mask=slot >= 0)


@triton.jit(do_not_specialize=["ids", "slots", "positions", "tokens_stride"])
def next_ids(
    ids: Pointer, slots: Pointer, positions: Pointer, tokens: Pointer, tokens_stride: Scalar
) -> None:
    """A padding row gets id 0, which can be scored."""
    row = tl.program_id(0)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row)
    following = tokens + slot * tokens_stride + position + 1
    tl.store(ids + row, tl.load(following, mask=slot >= 0, other=0))
