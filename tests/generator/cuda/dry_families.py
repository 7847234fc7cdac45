"""Compiles what the other families add to Llama's kernels: dry_families CAPABILITY

As in `dry_run`, there is no GPU and no memory. Prints the kernels in JSON.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import triton

from benchmarks.shapes import RandomWeights
from lockstep_generator.data.limits import Limits
from lockstep_generator.data.slots import SlotLayout
from lockstep_generator.execution.device_slots import DeviceSlots
from lockstep_generator.kernels.cuda.backend import CudaKernels
from lockstep_generator.kernels.interface import Rows
from lockstep_generator.models.config import read_config
from lockstep_generator.models.decoder import Decoder
from tests.generator.cuda.dry_run import Compiler, describe

ROWS = 600  # Takes matmul's largest tile, as one row takes its smallest.
# Between them they have every option. The sizes left out are those of GPT-2 and Gemma 3's defaults.
# Two layers, since a forward pass stops at the last one's attention.
CONFIGS = (
    {"model_type": "gpt2", "n_layer": 2},
    {"model_type": "gemma3_text", "num_hidden_layers": 2},
)


def compile_layers(kernels, stored):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(stored))
        config = read_config(stored["model_type"], Path(folder))
    decoder = Decoder(kernels, config, RandomWeights(torch.bfloat16, kernels.device))
    limits = Limits(config.vocab_size, (), ROWS, 1, 1)
    slots = DeviceSlots(SlotLayout(1, limits), kernels.device).tables
    model = decoder.allocate(pages=64, max_rows=ROWS, max_length=ROWS)
    for count in (1, ROWS):
        model.forward(slots, Rows(*torch.zeros(2, count, dtype=torch.int32, device=kernels.device)))


def main(capability):
    device = Compiler(int(capability))
    triton.runtime.driver.set_active(device)
    for stored in CONFIGS:
        compile_layers(CudaKernels(device), stored)
    kernels = [describe(compiled) for compiled in device.compiled.values()]
    print(json.dumps({"kernels": kernels, "shared_memory": device.shared_memory}))


if __name__ == "__main__":
    main(*sys.argv[1:])
