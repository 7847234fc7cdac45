"""Moves small tensors between host and device. Only `download` waits for the device."""

import numpy as np
import torch
from torch import Tensor

from lockstep_generator.data.slots import PADDING
from lockstep_generator.kernels.interface import Kernels


def pinned(values: Tensor, device: torch.device) -> Tensor:
    """What to give a `non_blocking` copy, which might wait if it read ordinary memory.

    Each call takes a buffer of its own, since the host runs passes ahead of the device. The caller
    may drop it at once: torch's allocator reuses it only after the copy.
    """
    return values.pin_memory() if device.type == "cuda" else values


def download(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors on the host, after one wait for all of them."""
    if tensors[0].is_cpu:
        return tensors
    copies = tuple(tensor.to("cpu", non_blocking=True) for tensor in tensors)  # These are pinned.
    torch.cuda.current_stream(tensors[0].device).synchronize()
    return copies


class Upload:
    """An int32 [fields, capacity] tensor at a fixed address, as captured kernels need."""

    def __init__(self, kernels: Kernels, fields: int, capacity: int) -> None:
        self.tensor = torch.zeros(fields, capacity, dtype=torch.int32, device=kernels.device)
        # Writing through NumPy is several times quicker than making a tensor from a list.
        direct = self.tensor.is_cpu and not kernels.graph_sizes
        self._direct = self.tensor.numpy() if direct else None

    def write(self, *fields: list[int]) -> None:
        """Fill the start of each field. Where batches are padded, the rest is PADDING."""
        count = len(fields[0])
        if self._direct is not None:
            self._direct[:, :count] = fields
        else:
            values = np.full(self.tensor.shape, PADDING, np.int32)
            values[:, :count] = fields
            staged = pinned(torch.from_numpy(values), self.tensor.device)
            self.tensor.copy_(staged, non_blocking=True)
