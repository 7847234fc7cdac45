"""Turns calls with adapters into launches."""

import torch
from numba import types
from torch import Tensor

from lockstep_generator.kernels.cpu import lora as kernels
from lockstep_generator.kernels.cpu.quantized.layout import PANEL
from lockstep_generator.kernels.cpu.staging import Staging
from lockstep_generator.kernels.cpu.team import Argument, Launch, Team
from lockstep_generator.kernels.cpu.tiles import WIDTH
from lockstep_generator.kernels.interface import Rows, Slots
from lockstep_generator.kernels.lora import Lora, LoraLimits, LoraStack, adjacent_parts, gated_parts
from lockstep_generator.kernels.matrix import Matrix

# In place of the expand's arguments. The type compiles a matmul that has no expand in it.
NO_LORA: tuple[Argument, ...] = (types.none, 0, 0)


def new_stack(matrix: Matrix, widths: list[int], limits: LoraLimits) -> LoraStack:
    panel = PANEL if matrix.encoding else WIDTH
    columns = sum(widths) + -sum(widths) % panel
    part_of = gated_parts(panel // 2, columns) if matrix.gated else adjacent_parts(widths, columns)
    return LoraStack(limits, matrix.inputs, part_of, panel, torch.float32, matrix.data.device)


class LoraLaunches:
    def __init__(self, team: Team) -> None:
        self._team, self._shrunk = team, Staging()

    def shrink(self, x: Tensor, lora: Lora) -> tuple[Launch, tuple[Argument, ...]]:
        """The launch, and the arguments with which the matmul after it expands the result."""
        stack, (rows, inputs) = lora.stack, x.shape
        shared = self._tables(lora), stack.parts, stack.max_rank
        items = -(-rows // kernels.SHRINK_ROWS) * stack.parts * kernels.SHRINK_SHARES
        grain = self._team.grain(items, 16 * inputs * min(rows, kernels.SHRINK_ROWS))
        arguments = *shared, stack.a.stride(2), x, x.stride(0), rows, inputs
        return Launch(kernels.shrink, items, arguments, grain), shared

    def embed(self, lora: Lora, slots: Slots, rows: Rows, out: Tensor, by_position: bool) -> Launch:
        table = self._tables(lora), lora.stack.a.stride(2), lora.stack.inputs
        entries = slots.tokens, slots.tokens.stride(0), rows.slots, rows.positions, int(by_position)
        results = out.shape[1], out, out.stride(0)
        return Launch(kernels.embed_lora, len(rows), (*table, *entries, *results), grain=16)

    def _tables(self, lora: Lora) -> kernels.LoraTables:
        stack, adapters = lora
        size = len(adapters) * stack.parts * stack.max_rank
        shrunk = self._shrunk(size)[:size].view(len(adapters), -1)
        return kernels.LoraTables(stack.a, stack.b, stack.ranks, stack.part_of, adapters, shrunk)
