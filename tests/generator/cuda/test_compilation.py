"""Every kernel that serving takes, compiled for real chips at real shapes. See `dry_run`."""

import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.families import PUBLISHED
from tests.support.quantized import FORMS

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
KERNELS = {
    *("embed", "norm", "linear", "pick", "append", "next_ids", "score", "scale_prompt_logits"),
    *("rotate_and_store", "attend", "merge"),
    *("process", "narrow", "choose"),
}
OF_OTHER_FAMILIES = {
    *("choose_experts", "sort_pairs", "expert_linear", "combine"),
    *("delta_net", "sigmoid_gate", "soft_cap"),
}
H100_SMS = 132
PRODUCTS = {80: "mma m16 k16", 90: "wgmma m64 k16"}


def compile_all(root, script, commands):
    """Each in a process of its own: one that interprets cannot compile."""

    def report(arguments):
        done = subprocess.run(
            [sys.executable, "-m", f"tests.generator.cuda.{script}", *map(str, arguments)],
            cwd=root,
            env=os.environ | {"TRITON_INTERPRET": "0"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    with ThreadPoolExecutor(min(len(commands), len(os.sched_getaffinity(0)))) as pool:
        return list(pool.map(report, commands))


@pytest.fixture(scope="module")
def reports(pytestconfig):
    commands = [(*build, *models) for build, models in BUILDS.items()]
    return dict(zip(BUILDS, compile_all(pytestconfig.rootpath, "dry_run", commands), strict=True))


@pytest.fixture(params=BUILDS, ids=lambda build: "sm{}-{}".format(*build))
def build(request):
    return request.param


def assert_fit(report):
    for kernel in report["kernels"]:
        assert kernel["cubin"] > 0
        assert kernel["shared"] <= report["shared_memory"], kernel
        assert kernel["scratch"] == 0, "a launch would allocate"
        integers = "u32", "b32", "u64", "b64"
        assert all(atomic.endswith(integers) for atomic in kernel["atomics"]), kernel
        assert not kernel["races"], kernel


def test_every_kernel_compiles_within_shared_memory(reports, build):
    assert {kernel["name"] for kernel in reports[build]["kernels"]} == KERNELS
    assert_fit(reports[build])


def test_every_family_compiles_at_a_real_checkpoints_shapes(pytestconfig):
    """All for Hopper. For Ampere, which has less shared memory, those that have every option."""
    others = "gpt2", "gemma3_text"
    some = *others, "gemma2", "gpt_neox", "gpt_oss", "glm4_moe", "qwen3_next"
    commands = [(80, *some), (90, *others, *PUBLISHED)]
    for (capability, *_), report in zip(
        commands, compile_all(pytestconfig.rootpath, "dry_families", commands), strict=True
    ):
        assert_fit(report)
        assert {kernel["name"] for kernel in report["kernels"]} > OF_OTHER_FAMILIES
        products = {name for kernel in report["kernels"] for name in kernel["products"]}
        assert products == {PRODUCTS[capability]}


def test_a_ranks_sums_have_the_parts_of_one_devices(pytestconfig):
    models = [f"llama_70b:{ranks}" for ranks in (1, 2, 4, 8)]
    commands = [(capability, *models, "smollm3:1", "smollm3:8") for capability in PRODUCTS]
    for capability, report in zip(
        PRODUCTS, compile_all(pytestconfig.rootpath, "dry_families", commands), strict=True
    ):
        assert_fit(report)
        sums = report["sums"]
        assert [sums[model] for model in models] == [sums[models[0]]] * 4
        assert sums["smollm3:8"] == sums["smollm3:1"]  # Unlike the 70B's, its sums are split.
        assert max(parts for _, parts, _, _ in sums["smollm3:1"]) > 1
        products = {name for kernel in report["kernels"] for name in kernel["products"]}
        assert products == {PRODUCTS[capability]}


@pytest.fixture(scope="module")
def occupancy(pytestconfig, reports):
    """After `reports`, which leaves most of these kernels in Triton's cache."""
    cases = compile_all(pytestconfig.rootpath, "dry_occupancy", [(86,), (90,)])
    return dict(zip((86, 90), cases, strict=True))


@pytest.mark.parametrize("rows", [1, 17, 64, 128])
def test_an_h100_holds_all_of_gate_and_up_in_one_wave(occupancy, rows):
    case = occupancy[90][f"{rows} rows"]
    assert H100_SMS < case["programs"] <= H100_SMS * case["on_an_sm"]


def test_an_h100_holds_two_programs_of_attention_on_an_sm(occupancy):
    assert occupancy[90]["heads of 128"]["on_an_sm"] >= 2


@pytest.mark.parametrize("capability", [86, 90])
def test_matmul_and_heads_of_any_size_load_ahead_within_shared_memory(occupancy, capability):
    for name, case in occupancy[capability].items():
        assert case["on_an_sm"] >= 1, name
        assert case["in_flight"] >= 2, name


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
    variants["pick"] /= 2  # It copies from two buffers, which may differ in type and width.
    assert max(variants.values()) <= len(BUILDS[build]), variants


def test_nothing_is_compiled_or_captured_after_warming_up(reports, build):
    for run in reports[build]["runs"].values():
        assert (run["late_compilations"], run["late_captures"]) == (0, 0)


def test_the_host_waits_once_a_step_however_many_guesses_it_has(reports, build):
    for run in reports[build]["runs"].values():
        assert run["guesses"] > 10 * run["steps"]
        assert run["waits"] == run["steps"]


@pytest.fixture(scope="module")
def quantized_reports(pytestconfig):
    commands = [(capability, "q4_k") for capability in PRODUCTS]
    done = compile_all(pytestconfig.rootpath, "dry_quantized", commands)
    return dict(zip(PRODUCTS, done, strict=True))


@pytest.mark.parametrize("capability", PRODUCTS)
def test_quantized_kernels_fit_shared_memory_and_registers(quantized_reports, capability):
    kernels = quantized_reports[capability]["kernels"]
    assert {kernel["name"] for kernel in kernels} == {"linear", "embed_quantized", "reorder"}
    assert_fit(quantized_reports[capability])
    for kernel in kernels:
        assert kernel["on_an_sm"] >= 1, kernel
        # The assembler may spill two registers by choice, to fit one more program on an SM.
        assert kernel["spilled"] <= 8, kernel


@pytest.mark.parametrize("capability", PRODUCTS)
@pytest.mark.parametrize("form", FORMS)
def test_quantized_weights_are_loaded_ahead_and_multiplied_alike_in_every_tile(
    quantized_reports, capability, form
):
    kernels = quantized_reports[capability]["kernels"]
    variants = [it for it in kernels if (it["name"], it["form"]) == ("linear", form)]
    for kernel in variants:
        assert kernel["in_flight"] >= 2, kernel
        assert kernel["stalls"] == [], kernel
        assert not kernel["races"], kernel
        assert kernel["products"] == [PRODUCTS[capability]], kernel
    assert len({tuple(kernel["k_widths"]) for kernel in variants}) == 1


def test_loras_kernels_fit_and_leave_the_matmuls_own_products_as_they_are(pytestconfig):
    reports = compile_all(pytestconfig.rootpath, "dry_lora", [(it,) for it in PRODUCTS])
    for report, product in zip(reports, PRODUCTS.values(), strict=True):
        assert_fit(report)
        kernels = report["kernels"]
        assert {it["name"] for it in kernels} == {"shrink", "linear", "pick", "embed_lora"}
        assert all(it["prefetches"] for it in kernels if it["name"] == "shrink")
        for kernel in (it for it in kernels if it["name"] == "linear"):
            assert kernel["products"] == [product], kernel
            assert set(kernel["plain"]["k_widths"]) <= set(kernel["k_widths"]), kernel
            assert kernel["in_flight"] >= 2, kernel
            assert kernel["spilled"] <= 8, kernel
