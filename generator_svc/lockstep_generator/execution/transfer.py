"""Moves small lists of integers to the device."""

import numpy as np
import torch


class Upload:
    """An int32 [fields, capacity] tensor at a fixed address, as captured kernels need."""

    def __init__(self, device: torch.device, fields: int, capacity: int) -> None:
        self.tensor = torch.zeros(fields, capacity, dtype=torch.int32, device=device)
        # Writing through NumPy is several times quicker than making a tensor from a list.
        self._direct = self.tensor.numpy() if device.type == "cpu" else None

    def write(self, *fields: list[int]) -> None:
        """Fill the start of each field."""
        count = len(fields[0])
        if self._direct is not None:
            self._direct[:, :count] = fields
        else:
            values = torch.from_numpy(np.array(fields, np.int32)).pin_memory()
            self.tensor[:, :count].copy_(values, non_blocking=True)
