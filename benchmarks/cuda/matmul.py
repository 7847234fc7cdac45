"""Each of a model's matmuls beside cuBLAS, which does only the product and no epilogue."""

from collections.abc import Sequence
from functools import partial

import torch

from benchmarks.cuda.rig import Rig, projections


def compare_matmuls(rig: Rig, model: str, row_counts: Sequence[int]) -> None:
    print("\n| matrix | rows | Lockstep, µs | cuBLAS, µs | time against cuBLAS |")
    print("|---|---|---|---|---|")
    for projection in projections(model):
        weights = rig.cold_weights(projection)
        matrices = [rig.pack(projection, weight) for weight in weights]
        linear = partial(rig.kernels.linear, add=projection.add)
        for rows in row_counts:
            x, out = rig.inputs(projection, rows), rig.outputs(projection, rows).zero_()
            plain = x.new_empty(rows, projection.weight_rows)
            ours = rig.microseconds_each([partial(linear, x, it, out) for it in matrices])
            theirs = rig.microseconds_each([partial(torch.mm, x, w.T, out=plain) for w in weights])
            print(f"| {projection} | {rows} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |")
