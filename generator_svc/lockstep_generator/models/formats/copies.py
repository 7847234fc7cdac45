"""An update's tensors, copied into host memory, so that what was checked is what gets written.

Files are read and never mapped: a mapped file that a trainer saves over would kill the process.
"""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from lockstep._service.startup import StartupError
from lockstep_generator.models.formats.named import DTYPES
from lockstep_generator.models.formats.safetensors import opened
from lockstep_generator.models.formats.schemes.base import FLOATS
from lockstep_generator.models.formats.update_memory import UpdateMemory

_CHUNK_BYTES = 2**20
_READERS = 4
# The wrappers of torch.compile, DDP, FSDP and activation checkpointing put these into names.
_WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class IncomingTensor:
    """Takes a tensor's bytes in pieces of any size, and rounds them to the copy's dtype."""

    def __init__(self, name: str, sent: torch.dtype, copy: Tensor) -> None:
        self._name, self._sent, self._copy = name, sent, copy.view(-1)
        self.size, self._received = copy.numel() * sent.itemsize, 0
        self._partial = b""  # The first bytes of a value.

    def add(self, data: bytes | memoryview) -> None:
        start, self._received = self._received, self._received + len(data)
        if self._received > self.size:
            self.check_complete()
        if self._sent == self._copy.dtype:
            if data:
                self._bytes()[start : self._received] = data
            return
        values, width = bytearray(self._partial + data), self._sent.itemsize
        count, first = len(values) // width, start // width
        self._partial = bytes(values[count * width :])
        if count:
            sent = torch.frombuffer(values, dtype=self._sent, count=count)
            self._copy[first : first + count] = sent

    def check_complete(self) -> None:
        if self._received != self.size:
            raise StartupError(
                f"The tensor {self._name} has {self._received} bytes, where its shape and dtype "
                f"call for {self.size}."
            )

    def read(self, descriptor: int, offset: int) -> None:
        """From a file. One that has become shorter leaves the tensor incomplete."""
        while wanted := self.size - self._received:
            start = self._received
            if self._sent == self._copy.dtype:
                self._received += os.preadv(descriptor, [self._bytes()[start:]], offset + start)
            else:
                self.add(os.pread(descriptor, min(wanted, _CHUNK_BYTES), offset + start))
            if self._received == start:
                return

    def _bytes(self) -> memoryview:
        return self._copy.view(torch.uint8).numpy().data


class TensorCopies:
    """With `dtype`, matrices are rounded to it as they arrive, as they would be at start."""

    def __init__(
        self, free_bytes: int, dtype: torch.dtype | None = None, memory: UpdateMemory | None = None
    ) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._free_bytes, self._dtype = free_bytes, dtype
        self._memory = memory or UpdateMemory()

    def clear(self) -> None:
        self.tensors.clear()
        self._memory.release()

    def expect(self, name: str, dtype: str, shape: tuple[int, ...]) -> IncomingTensor:
        """`dtype` is as safetensors writes it."""
        key = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
        if key in self.tensors:
            raise StartupError(f"The tensor {key} comes twice.")
        if dtype not in DTYPES:
            raise StartupError(f"The tensor {key} has the dtype {dtype!r}, which is not supported.")
        sent = held = DTYPES[dtype]
        if self._dtype and sent in FLOATS and len(shape) > 1:
            held = self._dtype
        self._free_bytes -= math.prod(max(1, size) for size in shape) * held.itemsize
        if self._free_bytes < 0:
            raise StartupError(
                f"The host has too little free memory for a copy of the update: it ran out at "
                f"{key}, of shape {list(shape)}."
            )
        self.tensors[key] = self._memory.allocate(shape, held)
        return IncomingTensor(key, sent, self.tensors[key])

    def read_files(self, paths: Sequence[Path]) -> None:
        """Of safetensors. None may change from before the first is read until after the last."""
        before = list(map(_version, paths))
        try:
            for path in paths:
                self._read_file(path)
        finally:
            for path, version in zip(paths, before, strict=True):
                if _version(path) != version:
                    raise StartupError(f"{path} changed while it was being read.")

    def _read_file(self, path: Path) -> None:
        with opened(path, backend="pread") as headers, path.open("rb") as file:
            offset = 8 + int.from_bytes(file.read(8), "little")  # The header's length, then itself.
            reads = []
            for key in headers.offset_keys():  # The format allows no gaps between tensors.
                stored = headers.get_slice(key)
                incoming = self.expect(key, stored.get_dtype(), tuple(stored.get_shape()))
                reads.append((incoming, offset))
                offset += incoming.size
            with ThreadPoolExecutor(_READERS) as pool:
                list(pool.map(lambda it: it[0].read(file.fileno(), it[1]), reads))
        for incoming, _ in reads:
            incoming.check_complete()


def _version(path: Path) -> tuple[int, ...] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns
