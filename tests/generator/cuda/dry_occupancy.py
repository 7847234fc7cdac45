"""What an SM can hold of the kernels that stream memory: dry_occupancy CAPABILITY

As in `dry_run`, there is no GPU and no memory. Prints each case in JSON.
"""

import json
import math
import re
import subprocess
import sys
import tempfile

import torch
import triton

from lockstep_generator.data.limits import Limits
from lockstep_generator.data.slots import SlotLayout
from lockstep_generator.execution.device_slots import DeviceSlots
from lockstep_generator.kernels.cuda.backend import CudaKernels
from lockstep_generator.kernels.interface import Rows
from lockstep_generator.kernels.sources import Dense
from tests.generator.cuda.dry_run import Compiler

DTYPE, LENGTH = torch.bfloat16, 32768
# Of an SM, from the CUDA programming guide. It has 1 KiB more than one program may opt in to.
REGISTERS, RESERVED_BYTES = 65536, 1024


class Recorder(Compiler):
    def __init__(self, capability):
        super().__init__(capability)
        self.latest = {}

    def launch(self, kernel, grid, *arguments, **options):
        self._grid = grid
        super().launch(kernel, grid, *arguments, **options)

    def _run(self, launch):
        compiled = launch()
        self.latest[compiled.name] = compiled, self._grid

    def occupancy(self, name):
        compiled, grid = self.latest[name]
        warp = 32 * 8 * math.ceil(resources(compiled)["REG"] / 8)  # They are given out in eights.
        waits = re.findall(r"cp\.async\.wait_group\s+(\d+)", compiled.asm["ptx"])
        return {
            "programs": math.prod(grid),
            "on_an_sm": min(
                REGISTERS // (warp * compiled.metadata.num_warps),
                (self.shared_memory + RESERVED_BYTES)
                // (compiled.metadata.shared + RESERVED_BYTES),
            ),
            # How many groups of copies may still be under way when it starts to multiply.
            "in_flight": max(map(int, waits), default=0),
        }


def resources(compiled):
    """A thread's REG, and its STACK in bytes, which is where registers spill."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name
        usage = subprocess.check_output(command, text=True)
    return {name: int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", usage)}


def gate_and_up(kernels, rows):
    """Llama-3.1-8B's."""
    weight = Dense(torch.empty(14336, 4096, dtype=DTYPE, device=kernels.device))
    x, out = (kernels.new_activations(rows, width, DTYPE) for width in (4096, 14336))
    kernels.linear(x, kernels.pack(weight, gate=weight), out)


def attention(kernels, heads, kv_heads, head_dim):
    slots = DeviceSlots(SlotLayout(1, Limits(256, (), LENGTH, 1, 1)), kernels.device).tables
    rows = Rows(*torch.zeros(2, 1, dtype=torch.int32, device=kernels.device))
    qkv, out = (
        kernels.new_activations(1, n * head_dim, DTYPE) for n in (heads + 2 * kv_heads, heads)
    )
    rotary = torch.empty(LENGTH, head_dim, device=kernels.device)
    cache = kernels.new_cache(64, kv_heads, head_dim, DTYPE)
    kernels.attention(qkv, rotary, cache, slots, rows, out)


def main(capability):
    device = Recorder(int(capability))
    triton.runtime.driver.set_active(device)
    kernels, report = CudaKernels(device), {}
    for rows in (1, 17, 64, 128):
        gate_and_up(kernels, rows)
        report[f"{rows} rows"] = device.occupancy("linear")
    for shape in ((32, 8, 128), (8, 4, 256)):
        attention(kernels, *shape)
        report[f"heads of {shape[2]}"] = device.occupancy("attend")
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
