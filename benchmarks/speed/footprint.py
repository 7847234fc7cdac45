"""How long the stack takes to start, and how much memory its generator needs."""

import random
import re
import time
from pathlib import Path

import httpx
import psutil

from lockstep_generator.data.slots import PAGE_SIZE


class GeneratorMemory:
    """Read from Linux's /proc, whose peak misses no moment."""

    def __init__(self, stack):
        children = psutil.Process(stack.process.pid).children()
        (pid,) = (child.pid for child in children if "lockstep_generator" in child.cmdline())
        self._folder = Path(f"/proc/{pid}")

    def read(self, field):
        status = (self._folder / "status").read_text()
        return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", status)[1])

    def reset_peak(self):
        (self._folder / "clear_refs").write_text("5")


def measure_start(table, start, weight_bytes):
    with start():
        pass  # Now the files and the compiled kernels are cached.
    started = time.perf_counter()
    with start() as stack:
        table.add("second start", "seconds until ready", [time.perf_counter() - started])
        memory, work = GeneratorMemory(stack), "generator memory"
        table.add(work, "the target's weights, GB", [weight_bytes / 1e9])
        table.add(work, "peak while loading, GB", [memory.read("VmHWM") / 1e9])
        table.add(work, "when ready, GB", [memory.read("VmRSS") / 1e9])


def measure_footprint(table, start, token_bytes):
    with start() as stack, httpx.Client(base_url=stack.url, timeout=3600) as http:
        memory, work = GeneratorMemory(stack), "generator memory"
        length = http.get("/v1/models").json()["data"][0]["max_model_len"] // PAGE_SIZE * PAGE_SIZE
        prompt = random.Random(0).choices(range(100, 10_000), k=length)
        memory.reset_peak()
        body = {"prompt": prompt, "echo": True, "max_tokens": 0, "logprobs": 20}
        (choice,) = http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
        assert sum(len(row or ()) >= 20 for row in choice["logprobs"]["top_logprobs"]) == length - 1
        measure = f"peak while scoring {length:,} tokens with 20 alternatives, GB"
        table.add(work, measure, [memory.read("VmHWM") / 1e9])
        table.add(work, "their KV pages, GB", [length * token_bytes / 1e9])
