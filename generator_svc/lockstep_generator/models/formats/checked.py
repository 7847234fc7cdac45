"""Checks each weight of an update when it is first read, and keeps it for the write."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.sources import WeightSource
from lockstep_generator.models.formats.checkpoint import Checkpoint, Stack
from lockstep_generator.models.formats.schemes.base import FLOATS
from lockstep_generator.models.formats.stored import StoredCheckpoint

_Weight = TypeVar("_Weight", bound=Tensor | WeightSource)
_SCANNERS = 2


class CheckedCheckpoint(Checkpoint):
    """A second pass reads, hashes and quantizes nothing, so it is quick and cannot be refused."""

    def __init__(self, stored: StoredCheckpoint) -> None:
        self._stored, self.name, self.dtype = stored, stored.name, stored.dtype
        self._tensors: dict[str, Tensor] = {}
        self._matrices: dict[str, WeightSource] = {}
        self._stacks: dict[str, list[WeightSource]] = {}
        self._differences: dict[tuple[str, str], bool] = {}
        self._scanners = ThreadPoolExecutor(_SCANNERS)
        self._scans: list[Future[None]] = []

    def check(self, read_all: Callable[[Checkpoint], None]) -> None:
        """The first pass. Other threads look for values that are not finite, while this hashes."""
        with self._scanners:
            read_all(self)
        for scan in self._scans:
            scan.result()

    def __contains__(self, key: str) -> bool:
        return key in self._stored

    def differ(self, key: str, other: str) -> bool:
        if (key, other) not in self._differences:
            self._differences[key, other] = self._stored.differ(key, other)
        return self._differences[key, other]

    def read(self, key: str, *shape: int) -> Tensor:
        if key not in self._tensors:
            self._tensors[key] = self._scanned(key, self._stored.read(key, *shape))
        return self._tensors[key]

    def matrix(self, key: str, outputs: int, inputs: int, transposed: bool = False) -> WeightSource:
        if key not in self._matrices:
            weight = self._stored.matrix(key, outputs, inputs, transposed)
            self._matrices[key] = self._scanned(key, weight)
        return self._matrices[key]

    def stack(self, key: str, form: Stack) -> list[WeightSource]:
        if key not in self._stacks:
            self._stacks[key] = [self._scanned(key, it) for it in self._stored.stack(key, form)]
        return self._stacks[key]

    def clear(self) -> None:
        self._scans.clear()
        self._stacks.clear()
        self._tensors.clear()
        self._matrices.clear()

    def _scanned(self, key: str, weight: _Weight) -> _Weight:
        self._scans.append(self._scanners.submit(self._require_finite, key, weight))
        return weight

    def _require_finite(self, key: str, weight: Tensor | WeightSource) -> None:
        """Quantizing a value that is not finite gives a scale that is not."""
        for part in [weight] if isinstance(weight, Tensor) else vars(weight).values():
            if isinstance(part, Tensor) and part.dtype in FLOATS and not is_finite(part):
                dtype = str(part.dtype).removeprefix("torch.")
                raise StartupError(
                    f"In {self.name!r}, {key} has a value that is not finite as {dtype}."
                )


def is_finite(tensor: Tensor) -> bool:
    """By its bits, at the speed of memory and with no mask of the tensor's size.

    As integers, an infinity and the NaNs of its sign lie above all finite values of that sign.
    """
    integers = torch.int16 if tensor.element_size() == 2 else torch.int32
    infinities = torch.tensor([math.inf, -math.inf], dtype=tensor.dtype, device="cpu")
    limits, bits = infinities.view(integers).numpy(), tensor.view(integers).numpy()
    unsigned = np.dtype(f"u{tensor.element_size()}")
    return bool(bits.max() < limits[0] and bits.view(unsigned).max() < limits.view(unsigned)[1])
