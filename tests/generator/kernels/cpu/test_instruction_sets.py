"""Every CPU gives the same bits, whatever its vector width."""

import hashlib
import os
import platform
import random
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lockstep_generator.kernels import load_kernels
from lockstep_generator.kernels.cpu.tiles import WIDTH
from tests.support.adapters import EVERYTHING, write_adapter
from tests.support.engines import Workshop, random_requests, run
from tests.support.families import write_family

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 targets")

AVX2 = "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+fma,+f16c"
# The kernels see AVX-512 and take its panels. LLVM heeds the later word, so this runs on AVX2.
WIDE_PANELS = f"{AVX2},+avx512f,-avx512f"


def digest_of_answers(*models):
    kernels = {2: load_kernels("cpu", 2)}
    requests = random_requests(random.Random(0), 40, longest_prompt=150)
    answers = [it for model in models for it in run(Workshop(kernels, model).engine(), requests)]
    with tempfile.TemporaryDirectory() as folder:
        lora = (("a", write_adapter(folder, models[0], rank=19, targets=EVERYTHING)),)
        engine = Workshop(kernels, models[0]).engine(lora=lora)
    answers += run(engine, [replace(it, adapter="a") for it in requests[:8]])
    return hashlib.sha256(repr([answer.bits for answer in answers]).encode()).hexdigest()


def compiled_for(name, features, *models):
    return subprocess.run(
        [sys.executable, "-m", "tests.generator.kernels.cpu.test_instruction_sets", *models],
        env=os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features},
        cwd=Path(__file__).parents[4],
        capture_output=True,
        text=True,
    )


def test_kernels_compiled_for_the_other_vector_width_give_this_machines_bits(target, tmp_path):
    others = (write_family(tmp_path / it, it, torch.bfloat16) for it in ("gemma3_text", "gpt2"))
    models = target, *others
    width, features = ("16", AVX2) if WIDTH == 64 else ("64", WIDE_PANELS)
    other = compiled_for("haswell", features, *models)
    assert other.stdout.split() == [width, digest_of_answers(*models)], other.stderr


def test_a_cpu_without_fused_multiply_add_is_refused(target):
    assert "needs an x86-64 CPU with AVX2" in compiled_for("nehalem", "+sse4.2", target).stderr


if __name__ == "__main__":
    print(WIDTH, digest_of_answers(*sys.argv[1:]))
