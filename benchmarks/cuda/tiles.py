"""Times each matmul with the tiles next to the one in use, and checks that none moves a bit."""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from unittest.mock import patch

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.cuda.rig import Projection, Rig, projections
from benchmarks.shapes import SHAPES
from lockstep._service.startup import StartupError
from lockstep_generator.kernels.cuda import tiles
from lockstep_generator.kernels.cuda.tiles import Tile

_MOST_WORKERS = 14
_MOST_SUMS_A_WARP = 64 * 64  # More would not stay in registers.

Verdicts = dict[Tile, bool]  # Whether each tile gave the bits of the first, the one in use.


def neighbours(tile: Tile, rows: int) -> list[Tile]:
    """Tiles that differ in one choice. Outputs and warps go together, as `tiles` explains."""
    outputs, warps = (128, 8) if tile.outputs == 64 else (64, 4)
    others = [
        tile._replace(outputs=outputs, warps=warps),
        tile._replace(rows=tile.rows // 2, spread=False),
        tile._replace(rows=tile.rows * 2),
        tile._replace(stages=tile.stages - 1),
        tile._replace(stages=tile.stages + 1),
        tile._replace(spread=False),
    ]
    return [
        it
        for it in others
        if it != tile
        and it.stages >= 2
        and 16 <= it.rows < 2 * max(rows, 16)
        and it.outputs * it.rows <= it.warps * _MOST_SUMS_A_WARP
    ]


@contextmanager
def using(tile: Tile) -> Iterator[None]:
    with patch.object(tiles, "choose_tile", lambda *_, **__: tile):
        yield


def compare_bits(rig: Rig, projection: Projection, rows: int) -> Verdicts:
    """Tiles too large for the GPU's shared memory are left out."""
    x, matrix = rig.inputs(projection, rows), rig.pack(projection, rig.weight(projection))
    with patch.object(tiles, "choose_tile", wraps=tiles.choose_tile) as spy:
        expected = rig.product(projection, x, matrix)
    in_use = tiles.choose_tile(*spy.call_args.args, **spy.call_args.kwargs)
    verdicts = {in_use: True}
    for tile in neighbours(in_use, rows):
        try:
            with using(tile):
                verdicts[tile] = torch.equal(rig.product(projection, x, matrix), expected)
        except OutOfResources:
            continue
    return verdicts


_worker_rig = cache(Rig)


def _compare_in_worker(device: str, dtype: str, case: tuple[Projection, int]) -> Verdicts:
    verdicts = compare_bits(_worker_rig(device, dtype), *case)
    torch.cuda.empty_cache()
    return verdicts


def print_times(rig: Rig, projection: Projection, tried: dict[int, Verdicts]) -> None:
    matrices = [rig.pack(projection, weight) for weight in rig.cold_weights(projection)]
    linear = partial(rig.kernels.linear, add=projection.add)
    for rows, verdicts in tried.items():
        x, out = rig.inputs(projection, rows), rig.outputs(projection, rows).zero_()
        times = {}
        for tile in verdicts:
            with using(tile):
                times[tile] = rig.microseconds_each([partial(linear, x, m, out) for m in matrices])
        in_use, *others = times
        against = [
            f"{_spell(it)} {times[it] / times[in_use]:.2f}" for it in sorted(others, key=times.get)
        ]
        cells = projection, rows, _spell(in_use), f"{times[in_use]:.1f}", ", ".join(against)
        print("|", " | ".join(map(str, cells)), "|")


def _spell(tile: Tile) -> str:
    return f"{tile.outputs}×{tile.rows} w{tile.warps} s{tile.stages}" + " split" * tile.spread


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cuda.tiles", description=__doc__)
    add = parser.add_argument
    add("--model", choices=SHAPES, default="llama-3.1-8b")
    add("--device", default="cuda")
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    add("--rows", nargs="+", type=int, default=[1, 32, 64, 128, 256, 2048])
    add("--repeats", type=int, default=5)
    options = parser.parse_args()
    try:
        rig = Rig(options.device, options.dtype, options.repeats)
    except StartupError as error:
        sys.exit(str(error))
    print(f"\n### {options.model}, {rig}\n")

    # Compiling takes most of the time. Many processes do it, and leave it in Triton's disk cache.
    cases = [(it, rows) for it in projections(options.model) for rows in options.rows]
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        compare = partial(_compare_in_worker, options.device, options.dtype)
        tried = dict(zip(cases, pool.map(compare, cases), strict=True))
    moved = [
        f"{_spell(tile)} moves bits of {projection} at {rows} rows."
        for (projection, rows), verdicts in tried.items()
        for tile, same in verdicts.items()
        if not same
    ]
    count = sum(len(verdicts) - 1 for verdicts in tried.values())
    print(*moved, f"Of {count} other tiles, {len(moved)} moved a bit.", sep="\n")

    print(
        "\nA tile is outputs×rows, warps, stages, and whether its split-K parts run side by side."
    )
    print("\n| matrix | rows | tile in use | µs | others, and their time against it |")
    print("|---|---|---|---|---|")
    for projection in projections(options.model):
        print_times(rig, projection, {rows: tried[projection, rows] for rows in options.rows})
    sys.exit(bool(moved))


if __name__ == "__main__":
    main()
