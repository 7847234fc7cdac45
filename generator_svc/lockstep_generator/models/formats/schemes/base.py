"""What a scheme provides, and how it sees a checkpoint."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.sources import Quantized
from lockstep_generator.models.formats.checkpoint import Stack

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Header(NamedTuple):
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]


class Form(NamedTuple):
    """How one module is quantized. A tile of `tile_outputs` × `block` weights shares a scale."""

    bits: int
    block: int
    tile_outputs: int = 1
    symmetric: bool = True
    is_float8: bool = False


@dataclass(frozen=True)
class Module:
    """The tensors of one projection or embedding, by the last word of their keys."""

    model: str
    name: str
    headers: Mapping[str, Header]
    load: Callable[[str], Tensor]  # By whole key.

    def __contains__(self, part: str) -> bool:
        return part in self.headers

    def read(self, part: str, dtypes: Collection[torch.dtype], *shape: int) -> Tensor:
        """Writers differ in whether they keep dimensions of size 1, so those do not count."""
        if part not in self:
            raise StartupError(f"The weights of {self.model!r} lack {self.name}.{part}.")
        tensor = self.load(f"{self.name}.{part}")
        if (
            tensor.squeeze().shape != tuple(n for n in shape if n != 1)
            or tensor.dtype not in dtypes
        ):
            wanted = f"{' or '.join(map(str, dtypes))} {list(shape)}"
            raise self.error(
                part, f"is {tensor.dtype} {list(tensor.shape)}, where the config calls for {wanted}"
            )
        return tensor.reshape(shape)

    def error(self, part: str, problem: str) -> StartupError:
        return StartupError(f"In {self.model!r}, {self.name}.{part} {problem}.")


class Scheme(ABC):
    """A module is quantized if it has tensors of the scheme, whatever the config's lists say."""

    name: str
    values: tuple[str, ...]  # What it may call a module's quantized values.
    tables: tuple[str, ...]  # The other tensors that it reads.
    # Whether it stores a transposed module (GPT-2's) as it does any other.
    takes_transposed = False

    @abstractmethod
    def form(self, module: Module) -> Form: ...

    @abstractmethod
    def matrix(self, module: Module, outputs: int, inputs: int) -> Quantized: ...

    def stack_sizes(self, headers: Mapping[str, Header]) -> dict[str, tuple[int, int]]:
        """`size` for each stack of experts that it holds, by the key that floats would have."""
        return {}

    def experts(self, module: Module, name: str, form: Stack) -> list[Quantized]:
        """Those of such a stack, which is that part of the module."""
        raise module.error(name, f"is a stack of experts, which {self.name} does not support")

    def size(self, module: Module) -> tuple[int, int]:
        """A module's parameters, and the bytes that they take once loaded. It reads no tensor."""
        form = self.form(module)
        header = next(module.headers[part] for part in self.values if part in module)
        parameters = math.prod(header.shape) * (32 // form.bits if header.dtype == "I32" else 1)
        tables = parameters // form.block * (4 if form.symmetric else 8)
        return parameters, parameters * form.bits // 8 + tables
