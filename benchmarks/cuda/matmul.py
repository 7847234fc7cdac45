"""Each of a model's matmuls beside cuBLAS, which does only the product and no epilogue."""

from collections.abc import Sequence
from functools import partial

import torch

from benchmarks.cuda.rig import Projection, Rig, projections, quantized_projections
from lockstep_generator.kernels.matrix import Matrix


def compare_matmuls(rig: Rig, model: str, row_counts: Sequence[int]) -> None:
    print("\n| matrix | rows | Lockstep, µs | cuBLAS, µs | time against cuBLAS |")
    print("|---|---|---|---|---|")
    for projection in projections(model):
        weights = rig.cold_weights(projection)
        matrices = [rig.pack(projection, weight) for weight in weights]
        for rows in row_counts:
            x = rig.inputs(projection, rows)
            plain = x.new_empty(rows, projection.weight_rows)
            ours = _microseconds(rig, projection, matrices, rows)
            theirs = rig.microseconds_each([partial(torch.mm, x, w.T, out=plain) for w in weights])
            print(f"| {projection} | {rows} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |")


def compare_quantized(
    rig: Rig, model: str, forms: Sequence[str], row_counts: Sequence[int]
) -> None:
    """Each quantized form beside Lockstep's own matmul at 16 bits."""
    print("\n| matrix | form | bits a weight | rows | µs | time against 16 bits |")
    print("|---|---|---|---|---|---|")
    for projection in quantized_projections(model):
        matrices = [rig.pack(projection, weight) for weight in rig.cold_weights(projection)]
        dense = {rows: _microseconds(rig, projection, matrices, rows) for rows in row_counts}
        for form in forms:
            first = rig.pack_quantized(projection, form)
            size = sum(it.nbytes for it in (first.data, *first.tables))
            more = range(rig.cold_copies(size) - 1)
            matrices = [first, *(rig.pack_quantized(projection, form) for _ in more)]
            bits = f"{8 * size / projection.weight_rows / projection.inputs:.2f}"
            for rows in row_counts:
                ours = _microseconds(rig, projection, matrices, rows)
                cells = projection, form, bits, rows, f"{ours:.1f}", f"{ours / dense[rows]:.2f}"
                print("|", " | ".join(map(str, cells)), "|")


def _microseconds(rig: Rig, projection: Projection, matrices: list[Matrix], rows: int) -> float:
    x, out = rig.inputs(projection, rows), rig.outputs(projection, rows).zero_()
    linear = partial(rig.kernels.linear, add=projection.add)
    return rig.microseconds_each([partial(linear, x, it, out) for it in matrices])
