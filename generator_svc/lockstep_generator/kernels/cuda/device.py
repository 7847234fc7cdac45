"""Where kernels run: on a GPU, or on the host under Triton's interpreter."""

import functools
import gc
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor

Grid = tuple[int, ...]


def strided(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor, tensor.stride(0)


def power_of_two(count: int) -> int:
    """The least that is as large."""
    return 1 << (count - 1).bit_length()


class Device(ABC):
    memory: torch.device
    architecture: str
    shared_memory: int  # The most bytes that one program may have.

    def launch(self, kernel: Any, grid: Grid, *arguments: object, **options: object) -> None:
        # Whether a multiply and an add are fused is decided anew for each variant of a kernel.
        self._run(functools.partial(kernel[grid], *arguments, **options, enable_fp_fusion=False))

    def enqueue(self, operation: Callable[[], object]) -> None:
        self._run(operation)

    @abstractmethod
    def _run(self, launch: Callable[[], object]) -> None: ...

    @abstractmethod
    def capture(self, run: Callable[[], None]) -> Callable[[], None]: ...

    @abstractmethod
    def free_memory(self) -> int: ...


class Gpu(Device):
    """All work goes to one stream, so one kernel ends before the next begins."""

    def __init__(self, index: int) -> None:
        self.memory = torch.device("cuda", index)
        torch.cuda.set_device(self.memory)
        properties: Any = torch.cuda.get_device_properties(index)
        self.architecture = f"sm{properties.major}{properties.minor}"
        self.shared_memory = properties.shared_memory_per_block_optin
        # Only for capturing, which the default stream does not allow.
        self._stream = torch.cuda.Stream(self.memory)  # type: ignore[no-untyped-call]

    def _run(self, launch: Callable[[], object]) -> None:
        # Triton launches on the calling thread's device, and a new thread's is the first.
        torch.cuda.set_device(self.memory)
        launch()

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        run()  # Compiles and loads the kernels, which is not safe while capturing.
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # Destroying an old graph in the middle of a capture would spoil it.
        try:
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                run()
        finally:
            if collecting:
                gc.enable()
        return graph.replay

    def free_memory(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.memory)[0]


class Interpreter(Device):
    """For TRITON_INTERPRET=1. Like a graph, a replay repeats launches with the same arguments."""

    memory = torch.device("cpu")
    architecture = "interpreter"
    shared_memory = 2**17

    def __init__(self) -> None:
        self._recording: list[Callable[[], object]] | None = None

    def _run(self, launch: Callable[[], object]) -> None:
        if self._recording is None:
            launch()
        else:
            self._recording.append(launch)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        launches: list[Callable[[], object]] = []
        self._recording = launches
        try:
            run()
        finally:
            self._recording = None

        def replay() -> None:
            for launch in launches:
                launch()

        return replay

    def free_memory(self) -> int:
        return psutil.virtual_memory().available
