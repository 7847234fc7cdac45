"""Compiles LoRA's kernels at Llama-3.1-8B's shapes: dry_lora CAPABILITY

As in `dry_run`, there is no GPU and no memory. Prints the kernels in JSON.
"""

import json
import sys

import torch
import triton

from benchmarks.cuda.rig import quantized_weight
from lockstep_generator.data.limits import Limits
from lockstep_generator.data.slots import SlotLayout
from lockstep_generator.execution.device_slots import DeviceSlots
from lockstep_generator.kernels.cuda.backend import CudaKernels
from lockstep_generator.kernels.interface import Rows
from lockstep_generator.kernels.lora import Lora, LoraLimits, embedding_stack
from lockstep_generator.kernels.sources import Dense
from tests.generator.cuda.dry_occupancy import Recorder, resources
from tests.generator.cuda.dry_run import describe

DTYPE, HIDDEN, INNER, LIMITS = torch.bfloat16, 4096, 14336, LoraLimits(4, 64)


def report(device, name):
    compiled, _ = device.latest[name]
    return describe(compiled) | device.occupancy(name) | {"spilled": resources(compiled)["STACK"]}


def compile_matmuls(device, kernels):
    """Split-K's smallest and largest tiles, and the largest without it, dense and quantized."""

    def dense(outputs):
        return Dense(torch.empty(outputs, HIDDEN, dtype=DTYPE, device=kernels.device))

    narrow = quantized_weight("q4_k", INNER, HIDDEN, device=kernels.device)
    qkv = kernels.pack(dense(6144)), [4096, 1024, 1024]
    gated = [(kernels.pack(up, gate=up), [INNER] * 2) for up in (dense(INNER), narrow)]
    for (matrix, widths), rows in ((qkv, 1), (qkv, 512), (gated[0], 512), (gated[1], 512)):
        x, out = (kernels.new_activations(rows, it, DTYPE) for it in (HIDDEN, matrix.outputs))
        kernels.linear(x, matrix, out)
        plain = report(device, "linear")
        adapters = torch.zeros(rows, dtype=torch.int32, device=kernels.device)
        lora = Lora(kernels.new_lora(matrix, widths, LIMITS, DTYPE), adapters)
        kernels.linear(x, matrix, out, lora=lora)
        yield report(device, "linear") | {"plain": plain, "rows": rows}
        yield report(device, "shrink")


def compile_embedding(device, kernels):
    slots = DeviceSlots(SlotLayout(1, Limits(256, (), 16, 1, 1)), kernels.device).tables
    rows = Rows(*torch.zeros(2, 1, dtype=torch.int32, device=kernels.device))
    adapters = torch.zeros_like(rows.slots)
    kernels.pick(slots.adapter[:, None], rows.slots, adapters[:, None])
    yield report(device, "pick")
    lora = Lora(embedding_stack(LIMITS, 256, HIDDEN, kernels.device), adapters)
    for by_position in (False, True):
        out = kernels.new_activations(1, HIDDEN, torch.float32)
        kernels.embed_lora(lora, slots, rows, out, by_position)
        yield report(device, "embed_lora")


def main(capability):
    device = Recorder(int(capability))
    triton.runtime.driver.set_active(device)
    kernels = CudaKernels(device)
    found = [*compile_matmuls(device, kernels), *compile_embedding(device, kernels)]
    print(json.dumps({"kernels": found, "shared_memory": device.shared_memory}))


if __name__ == "__main__":
    main(*sys.argv[1:])
