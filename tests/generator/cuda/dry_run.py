"""Serves full-size models with no GPU and no memory: dry_run CAPABILITY DTYPE MODEL...

Tensors are on torch's meta device, where reading one raises. A launch goes through Triton's own
specialisation, compiler and assembler, and stops short of the driver. Prints a report in JSON.
"""

import json
import re
import sys
from itertools import pairwise
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.shapes import SHAPES, RandomWeights
from lockstep.settings import Settings
from lockstep_generator.data.request import Request
from lockstep_generator.execution import executor
from lockstep_generator.kernels.cuda.backend import CudaKernels
from lockstep_generator.kernels.cuda.device import Device
from lockstep_generator.models.decoder import Decoder
from lockstep_generator.startup import assembly
from lockstep_generator.startup.capacity import Capacity
from lockstep_generator.startup.loading import Models

# The most that a program may opt in to, from the CUDA programming guide.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


class Compiler(Device):
    """Both the backend's device and Triton's driver."""

    memory = torch.device("meta")

    def __init__(self, capability):
        self.architecture, self.shared_memory = f"sm{capability}", SHARED_MEMORY[capability]
        self._target = GPUTarget("cuda", capability, 32)
        self.compiled, self.captures = {}, 0

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0

    def launch(self, kernel, grid, *arguments, **options):
        assert all(
            0 < size <= most for size, most in zip(grid, (2**31, 65535, 65535), strict=False)
        )
        super().launch(_Unlaunched(kernel), grid, *arguments, **options)

    def _run(self, launch):
        compiled = launch()
        self.compiled[compiled.hash] = compiled

    def enqueue(self, operation):
        operation()

    def capture(self, run):
        run()
        self.captures += 1
        return lambda: None

    def free_memory(self):
        return 80 * 2**30


class _Unlaunched:
    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self._kernel.run(*args, grid=grid, warmup=True, **kwargs)


def describe(compiled):
    ptx = compiled.asm["ptx"]
    products = re.findall(
        r"\b(wgmma|mma)\.(?:sync|mma_async\.sync)\.aligned\.(m\d+)n\d+(k\d+)", ptx
    )
    events = re.findall(r"wgmma\.wait_group|bar\.sync|cp\.async\.c", ptx)
    return {
        "name": compiled.name,
        "cubin": len(compiled.asm["cubin"]),
        "shared": compiled.metadata.shared,
        "scratch": compiled.metadata.global_scratch_size,
        "products": sorted({" ".join(product) for product in products}),
        "k_widths": sorted(set(re.findall(r"kWidth = (\d+)", compiled.asm["ttgir"]))),
        "atomics": sorted(set(re.findall(r"\b(?:atom|red)\.global\.\S+", ptx))),
        "prefetches": "cp.async" in ptx,
        # Refilling a buffer that another warp's product may still be reading.
        "races": ("wgmma.wait_group", "cp.async.c") in pairwise(events),
    }


def serve(device, name, dtype):
    """Warm an engine up, then see what batches of many sizes make it do."""
    kernels, config = CudaKernels(device), SHAPES[name]
    decoder = Decoder(kernels, config, RandomWeights(dtype, kernels.device))
    models = Models(decoder, decoder, Capacity(8192, 4096), "", "")
    waits = []

    def download(*tensors):
        waits.append(len(tensors))
        return tuple(torch.zeros_like(tensor, device="cpu").numpy() for tensor in tensors)

    with patch.object(executor, "download", download):
        engine = assembly.build_engine(models, Settings(speculate=3, max_num_batched_tokens=1001))
        warm = len(device.compiled), device.captures
        waits.clear()
        steps = guesses = 0
        for count, length in ((1, 1), (1, 16), (3, 17), (17, 5), (37, 2), (100, 3), (1, 1300)):
            prompts = [(count + row,) * length for row in range(count)]
            requests = [Request(it, max_tokens=7, logprobs=3, prompt_logprobs=1) for it in prompts]
            sequences = [engine.accept(request) for request in requests]
            for sequence in sequences:
                engine.add(sequence)
            while engine.busy:
                engine.step()
                steps += 1
            guesses += sum(sequence.guesses for sequence in sequences)
    return {
        "late_compilations": len(device.compiled) - warm[0],
        "late_captures": device.captures - warm[1],
        "steps": steps,
        "waits": len(waits),
        "guesses": guesses,
    }


def main(capability, dtype, *names):
    device = Compiler(int(capability))
    triton.runtime.driver.set_active(device)
    runs = {name: serve(device, name, getattr(torch, dtype)) for name in names}
    kernels = [describe(compiled) for compiled in device.compiled.values()]
    print(json.dumps({"runs": runs, "kernels": kernels, "shared_memory": device.shared_memory}))


if __name__ == "__main__":
    main(*sys.argv[1:])
