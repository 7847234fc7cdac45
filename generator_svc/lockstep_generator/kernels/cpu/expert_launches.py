"""Turns calls on experts into launches."""

from dataclasses import astuple

from numba import types
from torch import Tensor

from lockstep_generator.kernels.cpu import experts, routing
from lockstep_generator.kernels.cpu.interleaving import SCRATCH
from lockstep_generator.kernels.cpu.quantized.launches import Arguments, QuantizedLaunches
from lockstep_generator.kernels.cpu.quantized.layout import PANEL
from lockstep_generator.kernels.cpu.staging import Staging
from lockstep_generator.kernels.cpu.team import Launch, Team, strided
from lockstep_generator.kernels.cpu.tiles import HEIGHT, WIDTH
from lockstep_generator.kernels.cpu.vectors import LANES
from lockstep_generator.kernels.matrix import Matrix
from lockstep_generator.kernels.routing import Router, Routing
from lockstep_generator.kernels.sources import CHUNK


class ExpertLaunches:
    def __init__(self, team: Team, quantized: QuantizedLaunches, staging: Staging) -> None:
        self._team, self._quantized, self._staging = team, quantized, staging

    def route(self, logits: Tensor, router: Router, bias: Arguments, out: Routing) -> list[Launch]:
        (*rule, gain), rows, chosen = astuple(router), len(logits), strided(out.experts)
        choice = *strided(logits), *rule, float(gain), *bias, *chosen, *strided(out.weights)
        order = *chosen, rows, router.chosen, router.experts, out.places, out.sources, out.groups
        return [
            Launch(routing.choose, rows, choice, 16, 3 * (router.experts + LANES)),
            Launch(routing.sort, 1, order),
        ]

    def linear(
        self,
        x: Tensor,
        by_row: bool,
        matrix: Matrix,
        pairs: Routing,
        finish: Arguments,
        out: Tensor,
    ) -> list[Launch]:
        """There are items for as many experts as may have pairs. Those to spare end at once."""
        count, inputs, outputs = pairs.expert_count, matrix.inputs, out.shape[1]
        rows, used, groups = len(pairs.experts), min(count, len(out)), (pairs.groups, count)
        width = (PANEL if matrix.encoding else WIDTH) // (1 + matrix.gated)
        panels = -(-outputs // width)
        sizes = *groups, panels, matrix.outputs // count // width
        results, items = (*finish, *strided(out), outputs), used * panels
        tiles, grain = -(-len(out) // (used * HEIGHT)), -(-used * 16 // len(out))
        source = *strided(x), pairs.sources if by_row else types.none, inputs
        if matrix.encoding:
            variant, weights = self._quantized.weights(matrix)
            chunks, tile = weights[2] * weights[3], (variant, variant.instructions.height)
            rounded = self._staging(len(out) * chunks * variant.layout.activation_words)
            rounding = *groups, *tile, *source, chunks, rounded
            product = *sizes, *tile, rounded, *weights, *results
            share = self._team.grain(items, weights[1] * tiles)
            return [
                Launch(experts.quantize, used, rounding, grain, chunks * CHUNK),
                Launch(experts.quantized_linear, items, product, share, tile[1] * PANEL),
            ]
        if rows == 1:  # Each expert has one pair, which is interleaved as it is.
            tiled, stride, before = x, 0 if by_row else x.stride(0), []
        else:
            tiled, stride = self._staging(len(out) * inputs), inputs
            before = [Launch(experts.interleave, used, (*groups, *source, tiled), grain, SCRATCH)]
        row_bytes = WIDTH * matrix.data.element_size()
        product = *sizes, tiled, stride, inputs, *strided(matrix.data), row_bytes, *results
        share = self._team.grain(items, inputs * row_bytes * tiles)
        return [*before, Launch(experts.linear, items, product, share, rows * WIDTH)]

    def combine(self, results: Tensor, pairs: Routing, out: Tensor) -> Launch:
        shape = out.shape[1], pairs.experts.shape[1]
        arguments = *strided(results), *shape, pairs.places, *strided(pairs.weights), *strided(out)
        return Launch(routing.combine, len(out), arguments, grain=4)
