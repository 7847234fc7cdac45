"""Moves small tensors between host and device. Only `download` waits for the device."""

import torch
from torch import Tensor

from lockstep_generator.data.slots import Array


def pinned(values: Tensor, device: torch.device) -> Tensor:
    """What to give a `non_blocking` copy, which might wait if it read ordinary memory.

    Each call takes a buffer of its own, since the host runs passes ahead of the device. The caller
    may drop it at once: torch's allocator reuses it only after the copy.
    """
    return values.pin_memory() if device.type == "cuda" else values


def upload(values: Array, device: torch.device) -> Tensor:
    return pinned(torch.from_numpy(values), device).to(device, non_blocking=True)


def download(*tensors: Tensor) -> list[Array]:
    """Copies of the tensors, which later passes cannot overwrite, after one wait for them all."""
    if tensors[0].is_cpu:
        return [tensor.numpy().copy() for tensor in tensors]
    copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]  # Pinned.
    torch.cuda.current_stream(tensors[0].device).synchronize()
    return [copy.numpy() for copy in copies]
