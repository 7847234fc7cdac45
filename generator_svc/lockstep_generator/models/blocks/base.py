"""What the decoder asks of a block, and what it gives one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from lockstep_generator.kernels.interface import Kernels, Rows, Slots
from lockstep_generator.models.blocks.norm import Norm, NormConfig
from lockstep_generator.models.shard import Shard
from lockstep_generator.models.weights import WeightReader

State = TypeVar("State")


class Buffer(NamedTuple):
    """Names [rows, width] activations. Blocks that name equal buffers share one tensor."""

    name: str
    width: int
    dtype: torch.dtype
    per_row: int = 1  # How many of its rows each row of the pass has.


@dataclass(frozen=True)
class Workspace:
    """The tensors of one pass, with a row for each of its rows."""

    tensors: Mapping[Buffer, Tensor]
    adapters: Tensor | None = None  # int32: each row's, or None where all are the base model's.

    def __getitem__(self, buffer: Buffer) -> Tensor:
        return self.tensors[buffer]

    def first(self, rows: int, adapted: bool) -> Self:
        adapters = self.adapters[:rows] if adapted and self.adapters is not None else None
        tensors = {buffer: it[: rows * buffer.per_row] for buffer, it in self.tensors.items()}
        return type(self)(tensors, adapters)


@dataclass(frozen=True)
class BlockContext:
    """What a block is loaded with: its weights, and what all of a model's blocks have in common."""

    kernels: Kernels
    weights: WeightReader
    dtype: torch.dtype
    hidden_size: int
    norm: NormConfig
    shard: Shard
    routed: Buffer  # Each row's experts, layer after layer.
    layer_index: int = 0
    routed_at: int = 0  # This layer's first column there.

    @property
    def residual(self) -> Buffer:
        return Buffer("residual", self.hidden_size, torch.float32)

    @property
    def normed(self) -> Buffer:
        return Buffer("normed", self.hidden_size, self.dtype)

    def read_norm(self, name: str, width: int | None = None, gain: float = 1.0) -> Norm:
        return Norm(self.kernels, self.norm, self.weights, name, width or self.hidden_size, gain)


@dataclass(frozen=True)
class StateContext:
    """What a mixer's per-sequence state is allocated with."""

    pages: int
    window_pages: int | None  # Of sliding layers, if they have a page table of their own.
    states: Tensor  # float32 [places, `Mixer.state_words`]
    rotary_tables: Sequence[Tensor]  # One for each of the model's `rotary_frequencies`.


class Mixer(ABC, Generic[State]):
    """The block of a layer that passes information between positions, as attention does.

    It runs in two halves, since in the last layer only the rows that need logits take the second.
    """

    buffers: tuple[Buffer, ...]  # All that it uses.
    mixed: Buffer  # With the residual, all that the second half needs from the first.
    state_words: int = 0  # Of a sequence's state, if its size is fixed.

    @abstractmethod
    def new_state(self, context: StateContext) -> State:
        """What it remembers of the sequences between passes, such as a KV cache."""

    @abstractmethod
    def mix(self, state: State, slots: Slots, rows: Rows, work: Workspace) -> None:
        """Read the residual, add these rows to the state, and write `mixed`."""

    @abstractmethod
    def finish(self, work: Workspace) -> None:
        """Add to the residual, each row by itself."""


class FeedForward(ABC):
    """The block of a layer that treats each row by itself, as an MLP does."""

    buffers: tuple[Buffer, ...]  # All that it uses.

    @abstractmethod
    def read(self, work: Workspace) -> Tensor:
        """Its input, from the residual. A mixer's second half leaves that as it is."""

    @abstractmethod
    def finish(self, x: Tensor, work: Workspace) -> None:
        """Add to the residual."""
