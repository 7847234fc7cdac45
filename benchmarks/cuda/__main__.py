"""The CUDA backend beside cuBLAS, transformers and, where it is installed, vLLM.

Weights are random, so nothing is downloaded. One part's failure does not stop the others.
"""

import argparse
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from benchmarks.cuda.decoding import Times, print_bandwidth, time_engine
from benchmarks.cuda.engines import Job, Lockstep, LockstepWithDraft, Transformers, Vllm
from benchmarks.cuda.matmul import compare_matmuls, compare_quantized
from benchmarks.cuda.rig import Rig
from benchmarks.cuda.workloads import Workload, workloads
from benchmarks.shapes import SHAPES
from lockstep._service.startup import StartupError
from tests.support.quantized import FORMS


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.cuda", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=SHAPES, default=["llama-3.1-8b"])
    add("--draft", choices=SHAPES, default="llama-3.2-1b")
    add("--guesses", type=int, default=4)
    add("--device", default="cuda")
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    add("--rows", nargs="+", type=int, default=[1, 4, 16, 64, 128, 256, 1024, 4096])
    add("--forms", nargs="+", choices=FORMS, default=list(FORMS), help="of quantized weights")
    add("--quantized-rows", nargs="+", type=int, default=[1, 64, 1024])
    add("--batches", nargs="+", type=int, default=[1, 64, 256])
    add("--prompt", type=int, default=128, help="tokens in each prompt")
    add("--context", type=int, default=32768, help="tokens in the one long prompt")
    add("--tokens", type=int, default=64, help="tokens to time in each sequence")
    add("--repeats", type=int, default=3)
    options = parser.parse_args()
    sizes = options.guesses, options.prompt, options.context, options.tokens, options.repeats
    if min(*sizes, *options.rows, *options.quantized_rows, *options.batches) < 1:
        parser.error("every size must be at least 1")
    return options


def measure(rig: Rig, model: str, options: argparse.Namespace) -> list[str]:
    """Print the model's tables, the most telling first, and return the parts that failed."""
    failed = []

    @contextmanager
    def part(name: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            traceback.print_exc()
            failed.append(f"{name} at {model}")

    asked = workloads(options.batches, options.prompt, options.context, options.guesses)
    job = Job(model, options.draft, asked, 1 + options.tokens)
    ours: Times = {}
    with part("Lockstep"):
        ours = time_engine(rig, "Lockstep", Lockstep, job, {})
        if seconds := ours.get(Workload("greedy", (options.prompt,))):
            print_bandwidth(rig, model, seconds)
    with part("the draft"):
        time_engine(rig, f"Lockstep and {options.draft}", LockstepWithDraft, job, {})
    with part("the matmuls"):
        compare_matmuls(rig, model, options.rows)
    with part("the quantized matmuls"):
        compare_quantized(rig, model, options.forms, options.quantized_rows)
    with part("transformers"):
        time_engine(rig, "transformers", Transformers, job, ours)
    if rig.on_gpu and find_spec("vllm"):
        with part("vLLM"):
            time_engine(rig, "vLLM", Vllm, job, ours)
    else:
        print(f"\nvLLM was left out: {'it is not installed' if rig.on_gpu else 'it needs a GPU'}.")
    return failed


def main() -> None:
    options = parse_options()
    try:
        rig = Rig(options.device, options.dtype, options.repeats)
    except StartupError as error:
        sys.exit(str(error))
    failed = []
    for model in options.models:
        print(f"\n### {model}, {rig}")
        failed += measure(rig, model, options)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
