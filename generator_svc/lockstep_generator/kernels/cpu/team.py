"""The thread pool that runs kernels, with dynamic scheduling as in OpenMP.

A kernel is `f(item, scratch, *arguments)` over a range of independent items. A program is a list
of launches, each cut into tickets of a few items. Threads draw tickets in order from one counter,
and start a ticket once every earlier launch is done. So a thread that is late or preempted just
draws fewer, and a whole forward pass is one call from Python, with the GIL released.
"""

import platform
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from lockstep_generator.kernels.cpu.compiler import callable_without_gil, compile_function, inline
from lockstep_generator.kernels.cpu.pointers import (
    I32,
    I64,
    Pointer,
    PointerType,
    Typed,
    atomic_add,
    atomic_load,
    atomic_replace,
    call,
    operation,
    prefetch,
    view,
)
from lockstep_generator.kernels.cpu.tables import tables_type

# A tuple is a named one (tables.py). A Numba type only says which variant of a kernel to compile.
Argument: TypeAlias = Tensor | int | float | tuple[Tensor, ...] | types.Type

# The words of a launch. Its tickets are those from _FIRST up to _END, counted within the program.
_CODE, _FIRST, _END, _ITEMS, _GRAIN = range(5)
_INPUT, _STREAMS, _STREAM_BYTES, _ITEM_BYTES, _ARGUMENTS = range(5, 10)
_LAUNCH_WORDS = 32
# The words that threads share. Each counter has its own cache lines, and only ever grows.
_DRAWN, _DONE, _ISSUED, _PROGRAM, _ORIGIN, _SCRATCH, _SCRATCH_BYTES = 0, 16, 32, 33, 34, 35, 36

_PAUSES_BEFORE_YIELDING = 2000
_IDLE_YIELDS = 1000  # Under a millisecond: it bridges the Python between two programs.
_TICKET_BYTES = 2**19  # Less work than streaming this much is not worth a ticket of its own.
_MOST_PREFETCH_BYTES = 2**16  # Of each stream.
_POINTERS = {
    getattr(torch, name): PointerType(name)
    for name in ("float32", "float16", "bfloat16", "int8", "int16", "int32", "int64")
}


@operation
def _run_item(launch: Any, item: Any, scratch: Any) -> Typed:
    """Call a kernel. It is passed all the words; C calling conventions ignore the surplus."""

    def emit(builder: Any, launch: Any, item: Any, scratch: Any) -> None:
        words = [builder.load(builder.gep(launch, [I64(at)])) for at in range(_LAUNCH_WORDS)]
        arguments = [item, scratch, *words[_ARGUMENTS:]]
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        builder.call(builder.inttoptr(words[_CODE], kind.as_pointer()), arguments)

    return types.void, emit


@operation
def _relax(give_way: Any) -> Typed:
    """Wait a moment; or let another thread, such as the one we wait for, have this core."""

    def emit(builder: Any, give_way: Any) -> None:
        with builder.if_else(give_way) as (yielding, pausing):
            with yielding:
                call(builder, "sched_yield", I32)
            with pausing:
                if platform.machine() == "x86_64":
                    call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void, emit


@inline
def _wait(shared: Pointer, done: int, launch: Pointer, start: int, stop: int) -> None:
    """Until that many tickets are done, keep memory busy with what these items will read."""
    fetched, pauses = 0, 0
    while atomic_load(shared + _DONE) < done:
        if start < stop and fetched < min(
            (stop - start) * launch[_ITEM_BYTES], _MOST_PREFETCH_BYTES
        ):
            upcoming = view(launch[_INPUT] + start * launch[_ITEM_BYTES] + fetched, "int8")
            for stream in range(launch[_STREAMS]):
                prefetch(upcoming + stream * launch[_STREAM_BYTES], 256, 2)
            fetched += 256
        else:
            pauses += 1
            _relax(pauses > _PAUSES_BEFORE_YIELDING)


@inline
def _draw_tickets(shared: Pointer, thread: int) -> bool:
    """Work until no ticket is left to draw, and say whether there was any."""
    origin, launch = -1, shared
    while True:
        ticket = atomic_load(shared + _DRAWN)
        if ticket >= atomic_load(shared + _ISSUED):
            return origin >= 0
        if not atomic_replace(shared + _DRAWN, ticket, ticket + 1):
            continue
        # The program cannot end while we hold a ticket, so from here on it is safe to read.
        if origin != shared[_ORIGIN]:
            origin, launch = shared[_ORIGIN], view(shared[_PROGRAM], "int64")
        while ticket - origin >= launch[_END]:
            launch = launch + _LAUNCH_WORDS
        start = (ticket - origin - launch[_FIRST]) * launch[_GRAIN]
        stop = min(start + launch[_GRAIN], launch[_ITEMS])
        _wait(shared, origin + launch[_FIRST], launch, start, stop)
        for item in range(start, stop):
            _run_item(launch, item, shared[_SCRATCH] + thread * shared[_SCRATCH_BYTES])
        atomic_add(shared + _DONE, 1)


def _issue(shared: Pointer, program: int, tickets: int) -> None:
    """Offer a program to the other threads, work on it too, and wait for its end."""
    origin = shared[_ISSUED]
    shared[_PROGRAM], shared[_ORIGIN] = program, origin
    atomic_add(shared + _ISSUED, tickets)
    _draw_tickets(shared, 0)
    _wait(shared, origin + tickets, shared, 0, 0)


def _assist(shared: Pointer, thread: int) -> None:
    idle = 0
    while idle < _IDLE_YIELDS:
        idle = 0 if _draw_tickets(shared, thread) else idle + 1
        _relax(idle > 0)


def strided(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor, tensor.stride(0)


@dataclass(frozen=True)
class Launch:
    kernel: Callable[..., None]
    items: int
    arguments: Sequence[Argument]
    grain: int = 1  # Items a ticket.
    scratch: int = 0  # How many float32 an item needs.
    streams: Tensor | None = None  # Item i reads streams[:, i], which no launch writes.


class Program:
    """Launches in the form that threads read. It holds addresses, not the tensors."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._words = np.zeros((len(launches), _LAUNCH_WORDS), np.int64)
        self.address: int = self._words.ctypes.data
        self.scratch = max((launch.scratch for launch in launches), default=0)
        self.tickets = 0
        self._tables: list[Any] = []  # The words that arguments point to.
        for row, launch in zip(self._words, launches, strict=True):
            kinds, words = zip(*map(self._as_word, launch.arguments), strict=True)
            code = compile_function(launch.kernel, (types.int64, _POINTERS[torch.float32], *kinds))
            first, streams = self.tickets, launch.streams
            self.tickets += -(-launch.items // launch.grain)
            stream = (0, 0, 0, 0)
            if streams is not None:
                across, along = (it * streams.element_size() for it in streams.stride()[:2])
                stream = (streams.data_ptr(), len(streams), across, along)
            head = (code.address, first, self.tickets, launch.items, launch.grain, *stream)
            row[: _ARGUMENTS + len(words)] = head + words

    def _as_word(self, argument: Argument) -> tuple[Any, int]:
        if isinstance(argument, types.Type):
            return argument, 0
        if isinstance(argument, int):
            return types.int64, argument
        if isinstance(argument, float):
            return types.int64, int.from_bytes(struct.pack("<f", argument), "little")
        if isinstance(argument, tuple):
            self._tables.append(np.array([(it.data_ptr(), it.stride(0)) for it in argument]))
            pointers = tuple(_POINTERS[it.dtype] for it in argument)
            return tables_type(type(argument), pointers), self._tables[-1].ctypes.data
        return _POINTERS[argument.dtype], argument.data_ptr()


class Team:
    """The calling thread and `size - 1` others, which sleep when there is no work."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._shared = torch.zeros(_SCRATCH_BYTES + 1, dtype=torch.int64)
        self._scratch = torch.empty(size, 0, dtype=torch.float32)
        shared = _POINTERS[torch.int64]
        self._issue = callable_without_gil(_issue, (shared, types.int64, types.int64))
        self._assist = callable_without_gil(_assist, (shared, types.int64))
        self._closed = False
        self._alarms = [threading.Lock() for _ in range(size - 1)]  # Released to wake a thread.
        self._threads = [
            threading.Thread(target=self._work, args=pair, name="kernels", daemon=True)
            for pair in enumerate(self._alarms, start=1)
        ]
        for thread in self._threads:
            thread.start()

    def run(self, program: Program) -> None:
        if program.scratch > self._scratch.shape[1]:
            self._scratch = self._scratch.new_empty(self.size, -(-program.scratch // 1024) * 1024)
            self._shared[_SCRATCH] = self._scratch.data_ptr()
            self._shared[_SCRATCH_BYTES] = self._scratch[0].nbytes
        if program.tickets > 1:
            self._wake()
        self._issue(self._shared.data_ptr(), program.address, program.tickets)

    def grain(self, items: int, item_bytes: int) -> int:
        """Items a ticket, so that each is worth its overhead and all threads get equally many."""
        rounds = -(-items * item_bytes // (_TICKET_BYTES * self.size))
        return -(-items // (rounds * self.size))

    def close(self) -> None:
        self._closed = True
        self._wake()
        for thread in self._threads:
            thread.join()

    def _wake(self) -> None:
        for alarm in self._alarms:
            if alarm.locked():
                alarm.release()

    def _work(self, thread: int, alarm: threading.Lock) -> None:
        while not self._closed and alarm.acquire():
            self._assist(self._shared.data_ptr(), thread)
