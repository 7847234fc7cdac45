"""What loading asks of a format, beyond the weights: their size, and a hash of their values."""

from collections.abc import Callable
from typing import TypeVar

import torch
import xxhash
from torch import Tensor

from lockstep_generator.kernels.sources import WeightSource
from lockstep_generator.models.formats.checkpoint import Checkpoint

# Raise it with any change that moves a bit of a quantized model's answers, and of no other model's.
QUANTIZED_NUMERICS_VERSION = 1

_Weight = TypeVar("_Weight", bound=Tensor | WeightSource)


class StoredCheckpoint(Checkpoint):
    """`weight_bytes` is what the weights take once loaded. `quantization` names their scheme for
    messages, and is None where all are floats of 16 or 32 bits."""

    def __init__(
        self,
        name: str,
        dtype: torch.dtype,
        *,
        parameters: int,
        weight_bytes: int,
        quantization: str | None,
    ) -> None:
        self.name, self.dtype, self.quantization = name, dtype, quantization
        self.parameters, self.weight_bytes = parameters, weight_bytes
        self.on_read: Callable[[int], object] = lambda _parameters: None
        self.is_hashed = True  # If nobody needs the digest, values that go unused are never read.
        self._digest = xxhash.xxh3_128()

    @property
    def digest(self) -> str:
        """Of the values read so far, in that order, however they were stored or sharded."""
        return self._digest.hexdigest()

    def _hashed(self, weight: _Weight) -> _Weight:
        """Every weight that is read passes through here, once."""
        tensors: list[Tensor]
        if isinstance(weight, Tensor):
            tensors = [weight]
        else:
            tensors = [it for it in vars(weight).values() if isinstance(it, Tensor)]
            if weight.encoding:
                form = QUANTIZED_NUMERICS_VERSION, *weight.encoding
                self._digest.update(repr(form).encode())
        for tensor in tensors if self.is_hashed else ():
            self._digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        self.on_read(tensors[0].numel())
        return weight
