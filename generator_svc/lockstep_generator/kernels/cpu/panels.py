"""How a matrix lies in memory, which packing writes and matmul reads.

It is cut into panels of WIDTH outputs, each read front to back. A panel's inputs go round-robin,
RUN at a time, to STREAMS distant parts of memory, since a core reads several streams faster than
one. So the layout is [stream][panel][input][WIDTH].
"""

import torch
from torch import Tensor

from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.tiles import WIDTH

HALF = WIDTH // 2  # A gated panel holds this many gate outputs, then their up outputs.
STREAMS, RUN = 4, 64 // WIDTH
ROUND = STREAMS * RUN  # Inputs after which the first stream has its turn again.


@inline
def outputs_a_panel(gated: bool) -> int:
    return HALF if gated else WIDTH


@inline
def panel_size(inputs: int) -> int:
    """How many weights of each stream a panel of this many inputs takes."""
    return (inputs + ROUND - 1) // ROUND * RUN * WIDTH


@inline
def input_offset(k: int, stream_stride: int) -> int:
    """Where input k's weights are, from its panel's start in the first stream."""
    return k // RUN % STREAMS * stream_stride + (k // ROUND * RUN + k % RUN) * WIDTH


def by_panel(parts: list[Tensor], width: int) -> Tensor:
    """[panels, width, columns]: each panel has as many rows of each part, padded with zeros."""
    share = width // len(parts)
    if missing := -len(parts[0]) % share:
        parts = [torch.nn.functional.pad(part, (0, 0, 0, missing)) for part in parts]
    return torch.cat([part.reshape(-1, share, part.shape[1]) for part in parts], dim=1)
