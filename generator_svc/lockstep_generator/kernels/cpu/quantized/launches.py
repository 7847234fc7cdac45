"""Turns calls on quantized matrices into launches."""

from collections.abc import Callable

import torch
from torch import Tensor

from lockstep_generator.kernels.cpu.quantized import activations, matmul
from lockstep_generator.kernels.cpu.quantized.layout import PANEL, Layout, blocking
from lockstep_generator.kernels.cpu.quantized.variant import Variant
from lockstep_generator.kernels.cpu.team import Argument, Launch, Team
from lockstep_generator.kernels.matrix import Matrix
from lockstep_generator.kernels.sources import CHUNK

Arguments = tuple[Argument, ...]


class QuantizedLaunches:
    def __init__(self, team: Team, instruction_set: str, staging: Callable[[int], Tensor]) -> None:
        """`staging` gives room for so many float32, which no launch in between overwrites."""
        self._team, self.instruction_set, self._staging = team, instruction_set, staging
        self._no_order = torch.zeros(1, dtype=torch.int32)

    def embed(self, table: Matrix, rows: int, tokens: Arguments, results: Arguments) -> Launch:
        variant, weights = self.weights(table)
        shape = *self._order(table), table.outputs, table.inputs
        return Launch(matmul.embed, rows, (variant, *tokens, *weights, *shape, *results))

    def linear(self, x: Tensor, matrix: Matrix, outputs: int, results: Arguments) -> list[Launch]:
        variant, weights = self.weights(matrix)
        rows, height = len(x), variant.instructions.height
        tiles, chunks = -(-rows // height), weights[2] * weights[3]
        rounded = self._staging(rows * chunks * variant.layout.activation_words)
        source = x, x.stride(0), rows, tiles, matrix.inputs, chunks, *self._order(matrix)
        panels = -(-outputs * (1 + matrix.gated) // PANEL)
        return [
            Launch(activations.quantize, tiles, (variant, *source, rounded), 1, chunks * CHUNK),
            Launch(
                matmul.linear,
                panels,
                (variant, rounded, rows, tiles, *weights, *results, outputs),
                grain=self._team.grain(panels, weights[1] * tiles),
                scratch=height * PANEL,
                streams=matrix.data[None],
            ),
        ]

    def weights(self, matrix: Matrix) -> tuple[Variant, tuple[Tensor, int, int, int]]:
        assert matrix.encoding is not None
        variant = Variant(Layout.of(matrix.encoding), self.instruction_set)
        records, chunks = blocking(matrix.encoding, matrix.inputs)
        return variant, (matrix.data, matrix.data.stride(0), records, chunks)

    def _order(self, matrix: Matrix) -> tuple[Tensor, int]:
        return (self._no_order, 0) if matrix.order is None else (matrix.order, 1)
