"""Reads one tensor from a GGUF file."""

import numpy as np
import torch

from lockstep._service.gguf.header import StoredTensor
from lockstep._service.startup import StartupError
from lockstep_generator.kernels.sources import Dense, Grouped
from lockstep_generator.models.formats.gguf.blocks import unpack

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def read_tensor(tensor: StoredTensor, rotary_heads: int = 0) -> Dense | Grouped:
    """A vector comes as one row. A `Dense` may be a view of the file.

    The converter interleaves the two rotary halves of each of Llama's query and key heads. Given
    their number, this puts the outputs back in order.
    """
    try:
        # Mapped by itself, since the pages that were read stay resident while a mapping lives.
        data = np.asarray(np.memmap(tensor.path, np.uint8, "c", tensor.start, (tensor.size,)))
    except OSError as error:
        raise StartupError(f"{tensor.path} cannot be read ({error.strerror}).") from error
    except ValueError as error:
        raise StartupError(f"{tensor.path} was truncated while it was being read.") from error
    if rotary_heads:
        pairs = data.reshape(rotary_heads, -1, 2, tensor.size // tensor.shape[0])
        data = pairs.swapaxes(1, 2).ravel()
    rows = data.reshape(tensor.shape[0] if len(tensor.shape) > 1 else 1, -1)
    if tensor.type in FLOATS:
        return Dense(torch.from_numpy(rows).view(FLOATS[tensor.type]))
    weight = unpack(tensor.type, rows)
    if not all(it.isfinite().all() for it in (weight.scales, weight.offsets) if it is not None):
        raise StartupError(
            f"{tensor.path} is damaged: {tensor.name} has a scale that is not finite."
        )
    return weight
