"""Lays weights out in the panels that matmul reads."""

import contextlib
import mmap

import torch
from torch import Tensor

from lockstep_generator.kernels.cpu.compiler import plain
from lockstep_generator.kernels.cpu.matmul import STREAMS, dealt, place
from lockstep_generator.kernels.cpu.pointers import Pointer
from lockstep_generator.kernels.cpu.team import Launch, Program, Team
from lockstep_generator.kernels.cpu.tiles import WIDTH
from lockstep_generator.kernels.interface import Matrix

_HUGE_PAGE = 2**21
_REGION_BYTES = 2**26
_PANELS_AT_ONCE = 64  # Bounds the copies that packing makes.
_STAGGER = 17 * 64  # Elements between streams, so that they do not compete for a cache's sets.


def _transpose(
    panel: int,
    _: Pointer,
    rows: Pointer,
    order: Pointer,
    inputs: int,
    out: Pointer,
    stream_stride: int,
) -> None:
    rows, out = rows + panel * WIDTH * inputs, out + panel * WIDTH * dealt(inputs)
    # Four rows at a time: they are often a power of two apart, and more would evict each other.
    for column in range(0, WIDTH, 4):
        a, b = rows + order[column] * inputs, rows + order[column + 1] * inputs
        c, d = rows + order[column + 2] * inputs, rows + order[column + 3] * inputs
        for k in range(inputs):
            target = out + (place(k, stream_stride) + column)
            target[0], target[1], target[2], target[3] = a[k], b[k], c[k], d[k]


class Packer:
    """Packs weights end to end in huge pages, so that streaming them rarely misses the TLB."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._spare = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor, gate: Tensor | None, rounded: bool) -> Matrix:
        outputs, inputs = weight.shape
        parts = [weight] if gate is None else [gate, weight]
        share = WIDTH // len(parts)  # A panel's rows from each part.
        panels = -(-outputs // share)
        dtype = torch.int8 if rounded else weight.dtype
        size = panels * plain(dealt)(inputs) * WIDTH
        data = self._allocate(STREAMS * (size + _STAGGER) * dtype.itemsize).view(dtype)
        data = data.view(STREAMS, -1)[:, :size].view(STREAMS, panels, -1)
        scales = torch.empty(panels, WIDTH) if rounded else None
        for first in range(0, panels, _PANELS_AT_ONCE):
            these = slice(first, first + _PANELS_AT_ONCE)
            pieces = [part[these.start * share : these.stop * share] for part in parts]
            rows = torch.cat([_in_groups(piece, share) for piece in pieces], dim=1)
            if scales is not None:
                rows = rows.float()
                scales[these] = rows.abs().amax(dim=2).clamp_min(1e-30) / 127
                rows = rows.div_(scales[these, :, None]).round_().to(torch.int8)
            self._write_panels(rows, data[:, these])
        return Matrix(data, outputs, inputs, gate is not None, scales)

    def _write_panels(self, rows: Tensor, out: Tensor) -> None:
        order = torch.arange(WIDTH)
        if rows.dtype == torch.bfloat16:
            order = order.view(2, -1).T.contiguous()  # As `vectors.load` expects.
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[rows.element_size()]
        arguments = (rows.view(bits), order, rows.shape[2], out.view(bits), out.stride(0))
        self._team.run(Program([Launch(_transpose, len(rows), arguments)]))

    def _allocate(self, size: int) -> Tensor:
        if size > len(self._spare):
            length = max(size, _REGION_BYTES) + _HUGE_PAGE
            region = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            if hasattr(mmap, "MADV_HUGEPAGE"):
                with contextlib.suppress(OSError):  # A kernel may be built without them.
                    region.madvise(mmap.MADV_HUGEPAGE)
            spare = torch.frombuffer(region, dtype=torch.uint8)
            self._spare = spare[-spare.data_ptr() % _HUGE_PAGE :]
        taken, self._spare = self._spare[:size], self._spare[size + -size % 64 :]
        return taken


def _in_groups(rows: Tensor, size: int) -> Tensor:
    """[groups, size, inputs], the last group filled up with zeros."""
    if missing := -len(rows) % size:
        rows = torch.nn.functional.pad(rows, (0, 0, 0, missing))
    return rows.reshape(-1, size, rows.shape[1])
