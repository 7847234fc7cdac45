"""The sampling noise. `data.noise` has the formula."""

import triton
import triton.language as tl

from lockstep_generator.data import noise
from lockstep_generator.kernels.cuda.language import LIST_BLOCK, Block, Pointer, Scalar, log1p

_MIX64_A, _MIX64_B = tl.constexpr(noise.MIX64_A), tl.constexpr(noise.MIX64_B)
_MIX32_A, _MIX32_B = tl.constexpr(noise.MIX32_A), tl.constexpr(noise.MIX32_B)
_BELOW_ONE = tl.constexpr(noise.BELOW_ONE)


@triton.jit
def _mix64(signed: Block) -> Block:
    """Takes and gives int64, in which keys are stored."""
    x = signed.to(tl.uint64, bitcast=True)
    x = (x ^ (x >> 30)) * _MIX64_A
    x = (x ^ (x >> 27)) * _MIX64_B
    return (x ^ (x >> 31)).to(tl.int64, bitcast=True)


@triton.jit
def _mix32(x: Block) -> Block:
    x = (x ^ (x >> 16)) * _MIX32_A
    x = (x ^ (x >> 13)) * _MIX32_B
    return x ^ (x >> 16)


@triton.jit
def digest(
    slot_key: Scalar, history: Pointer, length: Scalar, share: Scalar, shares: Scalar
) -> Scalar:
    """One share of the sum of the history's hashes."""
    digests = tl.zeros((LIST_BLOCK,), tl.int64)
    for start in range(share * LIST_BLOCK, length, shares * LIST_BLOCK):
        at = start + tl.arange(0, LIST_BLOCK)
        token = tl.load(history + at, mask=at < length, other=0)
        digests += tl.where(at < length, _mix64(slot_key ^ (at.to(tl.int64) << 32 | token)), 0)
    return tl.sum(digests)


@triton.jit
def position_key(slot_key: Scalar, whole_digest: Scalar) -> Scalar:
    return _mix64(slot_key ^ whole_digest)


@triton.jit
def draw(key: Scalar, ids: Block) -> Block:
    bits = _mix32(_mix32(ids.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _BELOW_ONE)
    return -tl.log(-log1p(-u))
