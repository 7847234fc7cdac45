"""How quantized weights and activations lie in memory.

A matrix is cut into panels of 32 outputs, each read front to back as one record for each block:

    scales [32], offsets [32], multipliers [groups, 32], offset multipliers [groups, 32]
    values [chunks, planes, 32 outputs, 4 bytes]

A chunk of 32 inputs takes 8 steps of 4 inputs, which is what one lane of a dot-product instruction
adds up. With 8 bits, plane i is step i. With fewer, plane i holds the low nibbles of steps 2i and
2i + 1, and the planes after the fourth hold the bits that are left. Values are stored unsigned.
A float8 chunk is [32 inputs, 32 outputs].
"""

from typing import NamedTuple, Self

from lockstep_generator.kernels.sources import CHUNK, SUPER_BLOCK, Encoding

PANEL = 32  # Outputs. With a gate, 16 of the gate's and then their 16 partners.
STEPS = CHUNK // 4
PLANE_BYTES = 4 * PANEL

# A chunk of one row's activations is 32 int8, then these 32-bit words: their scale, minus their sum
# times that scale, and for each of two groups what to add to its integer sum for signed weights.
SCALE, SUM, START = 8, 9, 10
_CHUNK_WORDS = 12


class Layout(NamedTuple):
    """An encoding less what kernels learn only as they run, so that fewer are compiled."""

    bits: int
    zero_point: int  # What was added to each value, to make it unsigned.
    scale_bytes: int
    has_offsets: bool
    group: int
    is_float8: bool

    @classmethod
    def of(cls, encoding: Encoding) -> Self:
        zero_point = 2 ** (encoding.bits - 1) if encoding.signed and not encoding.is_float8 else 0
        return cls(
            *(encoding.bits, zero_point, encoding.scale_dtype.itemsize, encoding.has_offsets),
            *(encoding.group, encoding.is_float8),
        )

    @property
    def offsets_at(self) -> int:
        return PANEL * self.scale_bytes

    @property
    def multipliers_at(self) -> int:
        return self.offsets_at * (1 + self.has_offsets)

    @property
    def offset_multipliers_at(self) -> int:
        return self.multipliers_at + (PANEL * SUPER_BLOCK // self.group if self.group else 0)

    @property
    def values_at(self) -> int:
        multiplier_bytes = self.offset_multipliers_at - self.multipliers_at
        return self.offset_multipliers_at + multiplier_bytes * self.has_offsets

    @property
    def chunk_bytes(self) -> int:
        return self.bits * PLANE_BYTES

    @property
    def activation_words(self) -> int:
        """Of one row's chunk. Float8 weights meet float32 activations."""
        return CHUNK if self.is_float8 else _CHUNK_WORDS

    def record_bytes(self, chunks: int) -> int:
        return self.values_at + chunks * self.chunk_bytes


def blocking(encoding: Encoding, inputs: int) -> tuple[int, int]:
    """How many records a panel has, and how many chunks a record. The last is padded."""
    return -(-inputs // encoding.block), -(-encoding.block // CHUNK)
