"""Compiles published models' kernels: dry_families CAPABILITY NAME[:RANKS]...

As in `dry_run`, there is no GPU and no memory. Prints the kernels, and the matmuls' sums, in JSON.
"""

import json
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import triton

from benchmarks.shapes import RandomWeights
from lockstep_generator.data.limits import Limits
from lockstep_generator.data.slots import SlotLayout
from lockstep_generator.execution.device_slots import DeviceSlots
from lockstep_generator.kernels.cuda import matmul
from lockstep_generator.kernels.cuda.backend import CudaKernels
from lockstep_generator.kernels.interface import Rows
from lockstep_generator.kernels.sources import CHUNK, Grouped
from lockstep_generator.models.config import read_config
from lockstep_generator.models.decoder import Decoder
from lockstep_generator.models.shard import Shard
from tests.generator.cuda.dry_run import Compiler, describe
from tests.support.families import PUBLISHED

ROWS = 600  # Takes matmul's largest tile, as one row takes its smallest.
DEFAULTS = ("gpt2", "gemma3_text")  # transformers' defaults are the sizes of real checkpoints.


class Noting(Compiler):
    def __init__(self, capability):
        super().__init__(capability)
        self.sums = []  # Of each matmul: its inputs, and into what parts they are cut.

    def launch(self, kernel, grid, *arguments, **options):
        if kernel is matmul.linear:
            named = dict(zip(kernel.arg_names, arguments, strict=False)) | options
            self.sums.append([named[it] for it in ("inputs", "parts", "part_depth", "STEP")])
        super().launch(kernel, grid, *arguments, **options)


class InMxfp4(RandomWeights):
    def stack(self, key, form):
        values = torch.empty(form.outputs, form.inputs, dtype=torch.int8, device="meta")
        scales = torch.empty(form.outputs, form.inputs // CHUNK, device="meta")
        return [Grouped(values, scales, 5, CHUNK)] * (form.experts * form.parts)


def compile_layers(kernels, name, ranks):
    with tempfile.TemporaryDirectory() as folder:
        if name in DEFAULTS:
            Path(folder, "config.json").write_text(json.dumps({"model_type": name}))
        else:
            shutil.copy(PUBLISHED[name], Path(folder, "config.json"))
        config = read_config(name, Path(folder))
    config = replace(config, layers=tuple(dict.fromkeys(config.layers)))
    weights = (InMxfp4 if name == "gpt_oss" else RandomWeights)(torch.bfloat16, kernels.device)
    decoder = Decoder(kernels, config, weights, shard=Shard(ranks - 1, ranks))
    limits = Limits(config.vocab_size, (), ROWS, 1, 1)
    slots = DeviceSlots(SlotLayout(1, limits), kernels.device).tables
    model = decoder.allocate(pages=64, max_rows=ROWS, max_length=ROWS)
    for count in (1, ROWS):
        rows = Rows(*torch.zeros(2, count, dtype=torch.int32, device=kernels.device))
        picks = rows.slots[: kernels.logit_rows]
        model.forward(slots, rows)
        model.logits(picks, kernels.new_activations(len(picks), config.vocab_size, torch.float32))


def main(capability, *models):
    device, sums = Noting(int(capability)), {}
    triton.runtime.driver.set_active(device)
    for model in models:
        name, _, ranks = model.partition(":")
        device.sums = sums[model] = []
        compile_layers(CudaKernels(device), name, int(ranks or 1))
    kernels = [describe(compiled) for compiled in device.compiled.values()]
    print(json.dumps({"kernels": kernels, "sums": sums, "shared_memory": device.shared_memory}))


if __name__ == "__main__":
    main(*sys.argv[1:])
