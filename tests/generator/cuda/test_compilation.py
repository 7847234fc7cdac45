"""Every kernel that serving takes, compiled for real chips at real shapes. See `dry_run`."""

import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.timeout(900)

REAL = "llama-3.1-8b", "qwen3-0.6b"
BUILDS = {
    (80, "bfloat16"): REAL,
    (90, "bfloat16"): REAL,
    (80, "float16"): REAL,
    (90, "float16"): REAL,
    (86, "bfloat16"): REAL[:1],  # Has the least shared memory.
    (90, "float32"): ("toy",),  # No size is a power of two.
}
KERNELS = "append attend embed linear merge rms_norm rotate_and_store sample score"


@pytest.fixture(scope="module")
def reports(pytestconfig):
    """Each in a process of its own: one that interprets cannot compile."""

    def dry_run(build):
        command = [sys.executable, "-m", "tests.generator.cuda.dry_run", *map(str, build)]
        done = subprocess.run(
            [*command, *BUILDS[build]],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"TRITON_INTERPRET": "0"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    with ThreadPoolExecutor(min(len(BUILDS), len(os.sched_getaffinity(0)))) as pool:
        return dict(zip(BUILDS, pool.map(dry_run, BUILDS), strict=True))


@pytest.fixture(params=BUILDS, ids=lambda build: "sm{}-{}".format(*build))
def build(request):
    return request.param


def test_every_kernel_compiles_within_shared_memory(reports, build):
    kernels = reports[build]["kernels"]
    assert sorted({kernel["name"] for kernel in kernels}) == KERNELS.split()
    for kernel in kernels:
        assert kernel["cubin"] > 0
        assert kernel["shared"] <= reports[build]["shared_memory"], kernel
        assert kernel["scratch"] == 0, "a launch would allocate"
        assert all(atomic.endswith(("u32", "b32")) for atomic in kernel["atomics"]), kernel
        assert not kernel["races"], kernel


def test_every_tile_multiplies_with_the_same_instruction(reports, build):
    capability, dtype = build
    wanted = [] if dtype == "float32" else ["wgmma m64 k16" if capability == 90 else "mma m16 k16"]
    kernels = reports[build]["kernels"]
    for name in ("linear", "attend"):
        variants = [kernel for kernel in kernels if kernel["name"] == name]
        assert all(kernel["products"] == wanted and kernel["prefetches"] for kernel in variants)
        # It decides which inputs share an instruction.
        assert len({tuple(kernel["k_widths"]) for kernel in variants}) == 1


def test_only_matmul_has_more_than_one_variant_for_a_model(reports, build):
    variants = Counter(kernel["name"] for kernel in reports[build]["kernels"])
    del variants["linear"]
    assert max(variants.values()) <= len(BUILDS[build]), variants


def test_nothing_is_compiled_or_captured_after_warming_up(reports, build):
    for run in reports[build]["runs"].values():
        assert (run["late_compilations"], run["late_captures"]) == (0, 0)


def test_the_host_waits_once_a_step_however_many_guesses_it_has(reports, build):
    for run in reports[build]["runs"].values():
        assert run["guesses"] > 10 * run["steps"]
        assert run["waits"] == run["steps"]
