"""Compiles each quantized form at Llama-3.1-8B's shapes: dry_quantized CAPABILITY [FORM...]

The forms that are named get every tile, and the rest the smallest and the largest. As in `dry_run`,
there is no GPU and no memory. Prints the kernels in JSON.
"""

import json
import re
import sys
from functools import partial

import torch
import triton

from benchmarks.cuda.rig import quantized_weight
from lockstep_generator.data.limits import Limits
from lockstep_generator.data.slots import SlotLayout
from lockstep_generator.execution.device_slots import DeviceSlots
from lockstep_generator.kernels.cuda.backend import CudaKernels
from lockstep_generator.kernels.interface import Rows
from tests.generator.cuda.dry_occupancy import Recorder, resources
from tests.generator.cuda.dry_run import describe
from tests.support.quantized import FORMS

DTYPE, HIDDEN, INNER = torch.bfloat16, 4096, 14336


def compile_form(device, kernels, form, every_tile):
    source = partial(quantized_weight, form, device=kernels.device)
    up = source(INNER, HIDDEN)
    gate_and_up, down = kernels.pack(up, gate=up), kernels.pack(source(HIDDEN, INNER))
    cases = [(down, 1), (down, 512), (gate_and_up, 512)]
    if every_tile:
        cases = [(it, rows) for it in (down, gate_and_up) for rows in (1, 32, 64, 128, 256, 512)]
    for matrix, rows in cases:
        x = kernels.new_activations(rows, matrix.inputs, DTYPE)
        out = kernels.new_activations(
            rows, matrix.outputs, DTYPE if matrix.gated else torch.float32
        )
        kernels.linear(x, matrix, out, add=not matrix.gated)
        yield report(device, "linear") | {"form": form, "rows": rows, "gated": matrix.gated}
    if down.order is not None:
        yield report(device, "reorder") | {"form": form}

    slots = DeviceSlots(SlotLayout(1, Limits(256, (), 16, 1, 1)), kernels.device).tables
    rows = Rows(*torch.zeros(2, 1, dtype=torch.int32, device=kernels.device))
    out = kernels.new_activations(1, HIDDEN, torch.float32)
    kernels.embed(kernels.pack(source(256, HIDDEN)), slots, rows, out)
    yield report(device, "embed_quantized") | {"form": form}


def report(device, name):
    compiled, _ = device.latest[name]
    loops = re.findall(r"scf\.for (?:(?!scf\.for).)*?scf\.yield", compiled.asm["ttgir"], re.DOTALL)
    products = "".join(loop for loop in loops if re.search(r"tt\.dot|warp_group_dot", loop))
    slow = r"tt\.load|ttg\.convert_layout|ttg\.local_alloc|ttg\.local_store"
    return {
        **describe(compiled),
        **device.occupancy(name),
        "spilled": resources(compiled)["STACK"],
        # In the loop over inputs: loads that nothing prefetched, and trips through shared memory.
        "stalls": re.findall(slow, products) if products else None,
    }


def main(capability, *thorough):
    device = Recorder(int(capability))
    triton.runtime.driver.set_active(device)
    kernels = CudaKernels(device)
    found = [it for form in FORMS for it in compile_form(device, kernels, form, form in thorough)]
    print(json.dumps({"kernels": found, "shared_memory": device.shared_memory}))


if __name__ == "__main__":
    main(*sys.argv[1:])
