"""Gives every rank the update that rank 0 has checked, one weight at a time."""

import io
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from lockstep_generator.kernels.sources import WeightSource
from lockstep_generator.models.decoder import Decoder
from lockstep_generator.models.formats.checkpoint import Checkpoint, Stack

_T = TypeVar("_T")


def reload_all_ranks(decoder: Decoder, checkpoint: Checkpoint | None = None) -> None:
    """Only rank 0 has the checkpoint, so the others need neither its files nor room for it."""
    with decoder.shard.order("reload"):
        if checkpoint is None or decoder.shard.size > 1:
            checkpoint = _Shared(decoder, checkpoint)
        decoder.reload(checkpoint)


class _Shared(Checkpoint):
    """All ranks ask the same in the same order, and get rank 0's answers."""

    def __init__(self, decoder: Decoder, held: Checkpoint | None) -> None:
        self.dtype, self._shard, self._held = decoder.dtype, decoder.shard, held

    def __contains__(self, key: str) -> bool:
        return self._ask(lambda held: key in held)

    def differ(self, key: str, other: str) -> bool:
        return self._ask(lambda held: held.differ(key, other))

    def read(self, key: str, *shape: int) -> Tensor:
        return self._ask(lambda held: held.read(key, *shape))

    def matrix(self, key: str, outputs: int, inputs: int, transposed: bool = False) -> WeightSource:
        return self._ask(lambda held: held.matrix(key, outputs, inputs, transposed))

    def stack(self, key: str, form: Stack) -> list[WeightSource]:
        return self._ask(lambda held: held.stack(key, form))

    def _ask(self, question: Callable[[Checkpoint], _T]) -> _T:
        """Unlike pickle, torch saves views of one tensor only once."""
        saved = io.BytesIO()
        if self._held is None:
            answer: _T = torch.load(self._shard.from_rank(0, saved), weights_only=False)
        else:
            torch.save(answer := question(self._held), saved)
            saved.seek(0)
            self._shard.from_rank(0, saved)
        return answer
