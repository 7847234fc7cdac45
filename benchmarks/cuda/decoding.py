"""Tokens a second of whole engines, one engine at a time so that each has the GPU's memory."""

import gc
from dataclasses import replace
from functools import partial

import torch

from benchmarks.cuda.engines import Contender, Job
from benchmarks.cuda.rig import Rig, llama_config, projections
from benchmarks.cuda.workloads import Workload

Times = dict[Workload, float]  # The seconds in which every sequence gains one token.


def time_engine(rig: Rig, name: str, kind: type[Contender], job: Job, ours: Times) -> Times:
    """Print a row as each workload ends, with a comparison if it is among `ours`."""
    gc.collect()
    torch.cuda.empty_cache()
    job = replace(job, workloads=[it for it in job.workloads if kind.takes(it)])
    contender, times = kind(rig, job), {}
    print(f"\n| {name} | sequences | ms a token | tokens/s | |\n|---|---|---|---|---|")
    for workload in job.workloads:
        prompts = workload.prompts(llama_config(job.model)["vocab_size"])
        generate = partial(contender.generate, workload, prompts)
        remark = generate(job.tokens)  # Warms it up, and fills its prefix cache.
        whole, first = (rig.seconds(partial(generate, count)) for count in (job.tokens, 1))
        seconds = times[workload] = (whole - first) / (job.tokens - 1)
        if workload in ours:
            remark = f"Lockstep has {seconds / ours[workload]:.2f} times its speed"
        figures = f"{len(prompts)} | {1e3 * seconds:.2f} | {len(prompts) / seconds:.0f}"
        print(f"| {workload.name} | {figures} | {remark or ''} |")
    return times


def print_bandwidth(rig: Rig, model: str, seconds: float) -> None:
    """Of one stream that takes so long for a token."""
    *layer, head = (it.weight_rows * it.inputs for it in projections(model))
    weights = head + llama_config(model)["num_hidden_layers"] * sum(layer)
    rate = weights * rig.dtype.itemsize / seconds
    print(f"\nOne stream reads its weights at {rate / 1e9:.0f} GB/s.")
    if rig.on_gpu:
        gpu = torch.cuda.get_device_properties(rig.device)
        peak = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8  # From kHz and bits.
        print(f"That is {rate / peak:.0%} of the memory's {peak / 1e9:.0f} GB/s.")
