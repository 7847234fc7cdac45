"""The memory in which one launch of a call passes its results to the next."""

import torch
from torch import Tensor


class Staging:
    def __init__(self) -> None:
        # Outgrown buffers stay, since captured programs use them.
        self._buffers = [torch.empty(0, dtype=torch.float32)]

    def __call__(self, size: int) -> Tensor:
        """Room for at least so many float32. Each call reuses it."""
        if size > len(self._buffers[-1]):
            self._buffers.append(torch.empty(2 ** size.bit_length(), dtype=torch.float32))
        return self._buffers[-1]
