"""Makes the trials' tensors, in the model's dtype and the same at every start."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from lockstep_generator.data.limits import Limits
from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.data.slots import pages_for
from lockstep_generator.execution.device_slots import DeviceSlots
from lockstep_generator.kernels.interface import Kernels, Rows, Slots
from lockstep_generator.kernels.sources import Encoding
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.startup.self_test.trial import FEW

LENGTH = 260  # Of the longest sequence: enough for attention to split its keys.


class Inputs:
    def __init__(
        self,
        kernels: Kernels,
        config: ModelConfig,
        dtype: torch.dtype,
        encodings: Collection[Encoding] = (),
        takes_adapters: bool = False,
    ) -> None:
        self.kernels, self.config, self.dtype, self.encodings = kernels, config, dtype, encodings
        self.takes_adapters = takes_adapters
        self.generator = torch.Generator().manual_seed(0)
        held = kernels.new_activations(1, 1, dtype).dtype, kernels.cache_dtype(dtype)
        self.tolerance = max(1e-4, *(8 * torch.finfo(each).eps for each in held))

    def slots(self) -> Slots:
        """One greedy sequence, whose ids are 0 to FEW and whose pages are in reverse order."""
        request = Request(tuple(range(FEW + 1)), Sampling(temperature=0))
        limits = Limits(self.config.vocab_size, (), LENGTH, FEW, 1)
        slots = DeviceSlots.holding([request], limits, self.kernels.device).tables
        slots.pages[0] = self.integers(range(pages_for(LENGTH))[::-1])
        return slots

    def rows(self, count: int) -> Rows:
        """The first positions of that sequence."""
        return Rows(self.integers([0] * count), self.integers(range(count)))

    def integers(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.kernels.device)

    def activations(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A copy on the device, laid out as the backend likes."""
        rows, width = values.shape
        return self.kernels.new_activations(rows, width, dtype or self.dtype).copy_(values)

    def random(self, *shape: int) -> Tensor:
        """On the host."""
        return torch.randn(shape, generator=self.generator, dtype=torch.float32).to(self.dtype)

    def logits(self) -> Tensor:
        """On the host. No two of a row are equal, so there is one right order."""
        size = self.config.vocab_size
        ranks = [torch.randperm(size, generator=self.generator) for _ in range(FEW)]
        return -torch.stack(ranks).float().log1p()
