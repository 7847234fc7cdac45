"""The modules of a model that an adapter may change, and where each keeps its adapters."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from lockstep_generator.kernels.interface import Kernels
from lockstep_generator.kernels.lora import LoraLimits, LoraStack, embedding_stack
from lockstep_generator.kernels.matrix import Matrix
from lockstep_generator.kernels.sources import WeightSource
from lockstep_generator.models.modules import Module


class Target(NamedTuple):
    outputs: int
    inputs: int  # Of an embedding, its entries.
    stack: LoraStack
    # The parts of that stack, each with its outputs. A gate that is stored fused makes two.
    parts: tuple[tuple[int, slice | Tensor], ...] = ((0, slice(None)),)
    is_embedding: bool = False
    gain: float = 1.0  # What the model multiplies the module's result by.


class Targets:
    """Blocks add their modules as they load. With no room for adapters, it stays empty."""

    def __init__(self, kernels: Kernels, limits: LoraLimits, dtype: torch.dtype) -> None:
        self._kernels, self.limits, self._dtype = kernels, limits, dtype
        self.by_name: dict[str, Target] = {}
        self._table_digests: dict[str, bytes] = {}

    def on_matrix(self, matrix: Matrix, modules: Sequence[Module]) -> LoraStack | None:
        """`modules` are those that the matrix fuses, in order."""
        if not self.limits.places:
            return None
        if modules[0].name not in self.by_name:
            widths = [module.width for module in modules]
            stack = self._kernels.new_lora(matrix, widths, self.limits, self._dtype)
            for name, outputs, _ in modules:
                parts = tuple((at, it.kept) for at, it in enumerate(modules) if it.name == name)
                self.by_name[name] = Target(outputs, matrix.inputs, stack, parts)
        return self.by_name[modules[0].name].stack

    def on_embedding(
        self, name: str, entries: int, width: int, gain: float = 1.0
    ) -> LoraStack | None:
        if not self.limits.places:
            return None
        if name not in self.by_name:
            stack = embedding_stack(self.limits, entries, width, self._kernels.device)
            self.by_name[name] = Target(width, entries, stack, is_embedding=True, gain=gain)
        return self.by_name[name].stack

    def note_table(self, names: Sequence[str], weight: WeightSource) -> None:
        """PEFT saves a copy of an embedding or a head that it adapts, which `holds` recognizes."""
        if self.limits.places and weight.encoding is None and not weight.values.is_meta:
            self._table_digests |= dict.fromkeys(names, self._digest(weight.values))

    def holds(self, name: str, table: Tensor) -> bool | None:
        """Whether the model has that table. None if it cannot tell, as when it is quantized."""
        held = self._table_digests.get(name)
        return None if held is None else held == self._digest(table)

    def _digest(self, table: Tensor) -> bytes:
        """In bfloat16, since a trainer may have loaded a float32 model so."""
        digest = xxhash.xxh3_128()
        for rows in torch.split(table, 4096):
            rounded = rows.to(self._dtype).to("cpu", torch.bfloat16).contiguous()
            digest.update(rounded.view(torch.uint8).numpy().data)
        return digest.digest()
