"""The most that this machine can do: reading memory, and fused multiply-adds in float32."""

import time

import numpy as np
import torch

from lockstep_generator.kernels.cpu.pointers import prefetch
from lockstep_generator.kernels.cpu.team import Launch, Program, Team
from lockstep_generator.kernels.cpu.tiles import HEIGHT, WIDTH, accumulate, store_tile, zero_tile
from lockstep_generator.kernels.cpu.vectors import load, store

_BYTES = 2**30
_ITEMS = 256
_STEPS = 200_000


def _read(item, scratch, data, count, ahead):
    data, sums = data + item * count, load(data, 64)
    for start in range(0, count, 64):
        prefetch(data + (start + ahead), 64, 1)
        sums = sums + load(data + start, 64)
    store(scratch, sums)


def _multiply(item, scratch, data):
    sums, vector = zero_tile(HEIGHT), load(data, WIDTH)
    for step in range(_STEPS):
        sums = accumulate(sums, data + (step & 63), 64, vector)
    store_tile(sums, scratch, WIDTH)


class Ceilings:
    def __init__(self, threads):
        self._team = Team(threads)
        self._data = torch.from_numpy(
            np.ones(_BYTES // 4, np.float32)
        )  # NumPy asks for huge pages.

    def bytes_a_second(self):
        """With the best of a few prefetch distances."""
        count = len(self._data) // _ITEMS
        return _BYTES / min(self._seconds(_read, count, ahead) for ahead in (0, 512, 1024, 2048))

    def flops(self):
        return _ITEMS * _STEPS * HEIGHT * WIDTH * 2 / self._seconds(_multiply)

    def _seconds(self, kernel, *arguments, repeats=8):
        program = Program([Launch(kernel, _ITEMS, (self._data, *arguments), 1, HEIGHT * WIDTH)])
        started = time.perf_counter()
        for _ in range(repeats):
            self._team.run(program)
        return (time.perf_counter() - started) / repeats
