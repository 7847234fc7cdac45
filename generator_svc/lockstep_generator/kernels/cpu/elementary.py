"""exp, log and reductions along a row, built from operations that every CPU rounds alike.

A row may be read up to a vector past its end: buffers are padded, and such lanes are masked.
"""

from math import inf

from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.pointers import Pointer
from lockstep_generator.kernels.cpu.vectors import (
    LANES,
    Vector,
    count_from,
    fma,
    full,
    lane,
    load,
    reinterpret,
    store,
    to_float,
    where,
)

# ln 2 in two parts; the first has few enough bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = 0.6931471805599453 - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in a float32's low bits.
_SQRT_HALF_BITS = 0x3F3504F3


@inline
def exp(x: Vector) -> Vector:
    """Exactly 0 below -87, and e^88 above 88. NaN stays NaN."""
    x = where(x > 88.0, 88.0, x)
    rounded = fma(x, 1.4426950408889634, _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))  # x = n·ln 2 + r, with |r| ≤ 0.35
    series = fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24)
    series = fma(fma(fma(fma(series, r, 1 / 6), r, 0.5), r, 1.0), r, 1.0)
    return where(x < -87.0, 0.0, series * reinterpret((reinterpret(rounded) + 127) << 23))


@inline
def log(x: Vector) -> Vector:
    """For positive, normal x."""
    shifted = reinterpret(x) + (0x3F800000 - _SQRT_HALF_BITS)
    n = to_float(shifted >> 23) - 127.0
    m = reinterpret((shifted & 0x7FFFFF) + _SQRT_HALF_BITS)  # x = m·2ⁿ, with √½ ≤ m < √2
    s = (m - 1.0) / (m + 1.0)  # log m = 2·atanh s
    square = s * s
    series = fma(fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)
    return fma(n, _LN2_HIGH, fma(n, _LN2_LOW, series * s))


@inline
def log1p(x: Vector) -> Vector:
    """log(1 + x), precise for tiny x: the quotient undoes the rounding of the sum."""
    rounded = x + 1.0
    return where(rounded == 1.0, x, log(rounded) * (x / (rounded - 1.0)))


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (exp(0.0 - x) + 1.0)


@inline
def soft_capped(x: Vector, cap: float) -> Vector:
    """cap·tanh(x / cap)"""
    return (1.0 - 2.0 / (exp((x + x) / cap) + 1.0)) * cap


@inline
def normal_cdf(x: Vector) -> Vector:
    """To within 10⁻⁷, by formula 26.2.17 of Abramowitz and Stegun."""
    t = 1.0 / fma(where(x < 0.0, 0.0 - x, x), 0.2316419, 1.0)
    series = fma(fma(fma(t, 1.330274429, -1.821255978), t, 1.781477937), t, -0.356563782)
    tail = fma(series, t, 0.319381530) * t * exp(x * x * -0.5) * 0.3989422804014327
    return where(x < 0.0, tail, 1.0 - tail)


@inline
def store_within(row: Pointer, start: int, length: int, values: Vector) -> None:
    """LANES elements from `start`, but none past the row's length."""
    if start + LANES <= length:
        store(row + start, values)
    else:
        for index in range(length - start):
            row[start + index] = lane(values, index)


@inline
def load_within(row: Pointer, start: int, length: int, fill: float) -> Vector:
    """LANES elements from `start`, with `fill` in place of those past the row's length."""
    return where(count_from(start) < length, load(row + start, LANES), fill)


@inline
def row_max(row: Pointer, length: int) -> float:
    """Passes over NaN."""
    best = full(-inf)
    for start in range(0, length, LANES):
        x = load_within(row, start, length, -inf)
        best = where(x > best, x, best)
    result: float = lane(best, 0)
    for index in range(1, LANES):
        result = max(result, lane(best, index))
    return result
