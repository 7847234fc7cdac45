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


def _read(item, scratch, data, count, streams, ahead):
    share = count // streams
    data, sums = data + item * count, load(data, 32)
    for start in range(0, share, 32):
        for stream in range(streams):
            here = data + (stream * share + start)
            prefetch(here + ahead, 32, 1)
            sums = sums + load(here, 32)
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
        """The best of a few ways to read: streams for each thread, and prefetch distance."""
        count = len(self._data) // _ITEMS - 8 * 32 * 9  # Streams are no power of two apart.
        ways = ((1, 1024), (2, 256), (4, 256), (8, 128))
        return 4 * _ITEMS * count / min(self._seconds(_read, count, *way) for way in ways)

    def flops(self):
        return _ITEMS * _STEPS * HEIGHT * WIDTH * 2 / self._seconds(_multiply)

    def _seconds(self, kernel, *arguments, repeats=8):
        program = Program([Launch(kernel, _ITEMS, (self._data, *arguments), 1, HEIGHT * WIDTH)])
        started = time.perf_counter()
        for _ in range(repeats):
            self._team.run(program)
        return (time.perf_counter() - started) / repeats
