"""What `make gpu` runs, and how long each part may take."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from tests.gpu.runner import Step

# With a GPU, in seconds. A stage also gets what those before it left, so the sum bounds the whole.
SECONDS = {"wheels": 30, "versions": 45, "checks": 205, "tiles": 80, "benchmark": 160}
REHEARSAL_SLOWDOWN = 10  # The interpreter gets this many times as long.

SUITES = (
    "tests/generator/kernels/test_invariance.py",
    "tests/generator/kernels/test_reference.py",
    "tests/generator/kernels/test_lora.py",
    "tests/generator/kernels/test_masks.py",
    "tests/generator/kernels/test_packing.py",
    "tests/generator/kernels/test_quantized.py",
    "tests/generator/kernels/test_experts.py",
    "tests/generator/kernels/test_delta_net.py",
    "tests/generator/ranks/test_shards.py",
    "tests/generator/test_self_test.py",
    "tests/generator/cuda",
    "--ignore=tests/generator/cuda/test_compilation.py",  # It uses no GPU, and CI runs it.
)
_TOY_TILES = "--model toy --rows 1 40 --repeats 1"
_TOY_BENCHMARK = (
    "--models toy --draft toy --guesses 2 --rows 1 20 --batches 1 2 --prompt 3 --context 20 "
    "--tokens 1 --repeats 1 --forms q4_k gptq_act_order --quantized-rows 1"
)

VERSIONS = Step("versions", (sys.executable, "-m", "tests.gpu.versions"))


def unpack(wheels: list[Path], target: Path) -> Step:
    """Into a folder for the other steps' import path. The machine's Python is left as it is."""
    options = "--quiet --no-index --no-deps --no-compile --no-cache-dir --disable-pip-version-check"
    pip = sys.executable, "-m", "pip", "install", *options.split()
    return Step("wheels", (*pip, "--target", str(target), *map(str, wheels)))


def stages(on_gpu: bool) -> dict[str, list[Step]]:
    """The checks share the GPU, since compiling takes most of their time. Timings have it alone.

    `bits` also leaves the kernels of real shapes in Triton's cache, for the benchmark.
    """

    def pytest(name: str, most_workers: int, *paths: str) -> Step:
        options = ["--device=cuda", "-q", "--tb=short", "--durations=3", "-p", "no:cacheprovider"]
        options += ["-o", "timeout=0"]  # The step has its own limit.
        workers = min(most_workers, len(os.sched_getaffinity(0)))
        if workers > 1 and find_spec("xdist"):
            options += [f"--numprocesses={workers}", "--dist=worksteal"]
        return Step(name, (sys.executable, "-m", "pytest", *options, *paths))

    def module(name: str, path: str, toy_options: str = "") -> Step:
        options = [] if on_gpu else toy_options.split()
        return Step(name, (sys.executable, "-m", path, *options), markdown=bool(toy_options))

    return {
        "checks": [
            pytest("suites", 7 if on_gpu else 2, *SUITES),
            pytest("promise", 4 if on_gpu else 1, "tests/generator/test_promise.py"),
            pytest("bits", 4 if on_gpu else 1, "tests/gpu/test_real_shapes.py"),
            module("services", "tests.gpu.services"),
        ],
        "tiles": [module("tiles", "benchmarks.cuda.tiles", _TOY_TILES)],
        "benchmark": [module("benchmark", "benchmarks.cuda", _TOY_BENCHMARK)],
    }
