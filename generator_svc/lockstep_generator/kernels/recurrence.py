"""The state of a gated delta net, which is the same on every backend.

Its chunked and recurrent forms differ in bits, so prefill too takes one position after another.
Only known tokens reach the stored state. A guess advances a scratch copy, and leaves its inputs in
a ring, from which the next pass replays those that were kept. The ring also serves the convolution.

Each value head of a slot has a record of float32 words:

    the state's position, as int32, and padding   [HEADER]
    the state                                     [key_dim, state_width]
    the ring: q, k, v, b and a as projected       [RING, ring_width]
"""

from typing import NamedTuple

from torch import Tensor

from lockstep_generator.data.slots import MOST_RECURRENT_GUESSES

MOST_TAPS = 4
RING = MOST_RECURRENT_GUESSES + MOST_TAPS - 1  # Position p lies at p mod RING.
HEADER = SPARE = 16
COLUMNS = 64  # The state's width is a multiple of this.
L2_EPSILON = 1e-6


class DeltaShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def widths(self) -> list[int]:
        """Of a row's projections, in order: q, k, v, the output gate z, then b and a."""
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        return [keys, keys, values, values, self.value_heads, self.value_heads]

    @property
    def state_width(self) -> int:
        return self.value_dim + -self.value_dim % COLUMNS

    @property
    def ring_width(self) -> int:
        """With room for a vector that starts at the last value."""
        width = 2 * self.key_dim + self.value_dim + SPARE
        return width + -width % SPARE

    @property
    def head_words(self) -> int:
        return HEADER + self.key_dim * self.state_width + RING * self.ring_width

    @property
    def state_words(self) -> int:
        return self.value_heads * self.head_words


class DeltaWeights(NamedTuple):
    """All float32."""

    convolution: Tensor  # [taps, the widths of q, k and v + SPARE], the oldest position first
    rates: Tensor  # [value_heads, 2]: transformers' A_log and dt_bias
    norm: Tensor  # [value_dim]
