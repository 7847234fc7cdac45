"""The gated delta net, one position after another. recurrence.py describes its state.

A program holds one head's state in registers, and stores it when it reaches the last known token.
"""

import triton
import triton.language as tl
from torch import Tensor

from lockstep_generator.kernels import recurrence
from lockstep_generator.kernels.cuda.device import Device, power_of_two, strided
from lockstep_generator.kernels.cuda.language import Block, Pointer, Scalar, log1p, sigmoid
from lockstep_generator.kernels.interface import Rows, Slots
from lockstep_generator.kernels.recurrence import DeltaShape, DeltaWeights

_RING, _HEADER = tl.constexpr(recurrence.RING), tl.constexpr(recurrence.HEADER)
_SPARE, _L2_EPSILON = tl.constexpr(recurrence.SPARE), tl.constexpr(recurrence.L2_EPSILON)
_STATE_A_WARP = 2048  # 64 registers of each thread.


@triton.jit
def _convolved(
    ring: Block,
    kernel: Block,
    stride: Scalar,
    wanted: Block,
    position: Scalar,
    RING_WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> Block:
    sums = tl.zeros(wanted.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        at = position + tap + 1 - TAPS
        x = tl.load(ring + at % _RING * RING_WIDTH, mask=wanted & (at >= 0), other=0.0)
        sums += x * tl.load(kernel + tap * stride, mask=wanted, other=0.0)
    return sums * sigmoid(sums)


@triton.jit
def _unit(x: Block) -> Block:
    return x / tl.sqrt_rn(tl.sum(x * x) + _L2_EPSILON)


@triton.jit
def _copy(source: Block, target: Block, wanted: Block) -> None:
    tl.store(target, tl.load(source, mask=wanted).to(tl.float32), mask=wanted)


@triton.jit(do_not_specialize=["slots", "positions", "key_heads", "value_heads"])
def delta_net(
    x: Pointer,
    x_stride: Scalar,
    slots: Pointer,
    positions: Pointer,
    known: Pointer,
    states: Pointer,
    states_stride: Scalar,
    key_heads: Scalar,
    value_heads: Scalar,
    weights: tl.tuple,  # `DeltaWeights`
    epsilon: Scalar,
    out: Pointer,
    out_stride: Scalar,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,  # These two are those sizes, up to a power of two.
    VALUES: tl.constexpr,
    WIDTH: tl.constexpr,  # Of the state.
    RING_WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """The grid is [rows, value heads]. The program of a slot's first row computes all its rows."""
    first, rows, head = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    slot, start = tl.load(slots + first), tl.load(positions + first)
    if (slot < 0) | (tl.load(slots + first - 1, mask=first > 0, other=-1) == slot):
        return
    end = start + 1
    while tl.load(slots + first + end - start, mask=first + end - start < rows, other=-1) == slot:
        end += 1
    known_end = tl.minimum(end, tl.load(known + slot))

    k, v, gate = tl.arange(0, KEYS), tl.arange(0, VALUES), tl.arange(0, 2)
    is_key, is_value = k < KEY_DIM, v < VALUE_DIM
    channels = 2 * key_heads * KEY_DIM + value_heads * VALUE_DIM
    query_at = head // (value_heads // key_heads) * KEY_DIM + k
    key_at, own = query_at + key_heads * KEY_DIM, head * VALUE_DIM + v
    value_at = 2 * key_heads * KEY_DIM + own
    gates_at = channels + value_heads * VALUE_DIM + head + gate * value_heads
    record = states + slot.to(tl.int64) * states_stride
    record += head * (_HEADER + KEY_DIM * WIDTH + _RING * RING_WIDTH)
    stored = record + _HEADER + k[:, None] * WIDTH + v[None, :]
    in_state = is_key[:, None] & is_value[None, :]
    ring = record + _HEADER + KEY_DIM * WIDTH
    queries, keys, values = ring + k, ring + KEY_DIM + k, ring + 2 * KEY_DIM + v
    gates = ring + 2 * KEY_DIM + VALUE_DIM

    stored_at = tl.load(record, mask=start > 0, other=0.0).to(tl.int32, bitcast=True)
    state = tl.load(stored, mask=in_state & (start > 0), other=0.0)
    rate, rate_bias = (
        tl.exp(tl.load(weights.rates + 2 * head)),
        tl.load(weights.rates + 2 * head + 1),
    )
    norm, kernel = tl.load(weights.norm + v, mask=is_value), weights.convolution
    for index in range(stored_at, end):
        position = tl.cast(index, tl.int32)
        row, entry = tl.cast(first + position - start, tl.int64), position % _RING * RING_WIDTH
        source = x + row * x_stride
        if position >= start:
            _copy(source + query_at, queries + entry, is_key)
            _copy(source + key_at, keys + entry, is_key)
            _copy(source + value_at, values + entry, is_value)
            _copy(source + gates_at, gates + entry + gate, gate < 2)
        tl.debug_barrier()  # Each thread reads what others have put in the ring.
        stride = channels + _SPARE
        query = _convolved(queries, kernel + query_at, stride, is_key, position, RING_WIDTH, TAPS)
        key = _convolved(keys, kernel + key_at, stride, is_key, position, RING_WIDTH, TAPS)
        value = _convolved(values, kernel + value_at, stride, is_value, position, RING_WIDTH, TAPS)
        query, key = _unit(query) * KEY_DIM**-0.5, _unit(key)
        a = tl.load(gates + entry + 1) + rate_bias
        state *= tl.exp(-rate * tl.where(a > 20.0, a, log1p(tl.exp(a))))
        delta = (value - tl.sum(state * key[:, None], 0)) * sigmoid(tl.load(gates + entry))
        state += key[:, None] * delta[None, :]
        if position == known_end - 1:
            tl.store(stored, state, mask=in_state)
        if position >= start:
            read = tl.sum(state * query[:, None], 0)
            read *= norm / tl.sqrt_rn(tl.sum(read * read) / VALUE_DIM + epsilon)
            z = tl.load(source + channels + own, mask=is_value).to(tl.float32)
            result = (read * z * sigmoid(z)).to(out.dtype.element_ty)
            tl.store(out + row * out_stride + own, result, mask=is_value)
    tl.store(record, known_end.to(tl.float32, bitcast=True))


def launch(
    device: Device,
    projected: Tensor,
    shape: DeltaShape,
    weights: DeltaWeights,
    epsilon: float,
    states: Tensor,
    slots: Slots,
    rows: Rows,
    out: Tensor,
) -> None:
    keys, values = map(power_of_two, (shape.key_dim, shape.value_dim))
    device.launch(
        delta_net,
        (len(rows), shape.value_heads),
        *(*strided(projected), rows.slots, rows.positions, slots.known, *strided(states)),
        *(shape.key_heads, shape.value_heads, weights, float(epsilon), *strided(out)),
        KEY_DIM=shape.key_dim,
        VALUE_DIM=shape.value_dim,
        KEYS=keys,
        VALUES=values,
        WIDTH=shape.state_width,
        RING_WIDTH=shape.ring_width,
        TAPS=len(weights.convolution),
        num_warps=min(max(keys * values // _STATE_A_WARP, 1), 16),
        num_stages=1,
    )
