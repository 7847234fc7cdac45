"""The CUDA backend beside cuBLAS and transformers: python -m benchmarks.cuda [--models NAME...]

Weights are random, so nothing is downloaded. Under TRITON_INTERPRET=1 it runs, but its times mean
nothing: use `--models toy --dtype float16` there.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.shapes import SHAPES, RandomWeights
from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.data.slots import pages_for
from lockstep_generator.kernels import load_kernels
from lockstep_generator.kernels.interface import Kernels
from lockstep_generator.kernels.sources import Dense
from lockstep_generator.models.decoder import Decoder
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.startup.assembly import build_engine
from lockstep_generator.startup.capacity import Capacity
from lockstep_generator.startup.loading import Models
from lockstep_generator.startup.self_test import self_test

COLD_BYTES = 2**29  # Copies of a weight are read in turn until they are this much, to defeat L2.
MOST_COPIES = 128

Generate = Callable[[int, int], object]  # Of so many sequences, so many tokens each.


def matrices(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """Outputs and inputs."""
    hidden, inner, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
    return {
        "qkv": ((config.heads + 2 * config.kv_heads) * head_dim, hidden),
        "attention out": (hidden, config.heads * head_dim),
        "gate and up": (2 * inner, hidden),
        "down": (hidden, inner),
        "head": (config.vocab_size, hidden),
    }


class Bench:
    def __init__(self, kernels: Kernels, config: ModelConfig, options: argparse.Namespace) -> None:
        self.kernels, self.config, self.options = kernels, config, options
        self.dtype, self.on_gpu = getattr(torch, options.dtype), kernels.device.type == "cuda"
        self.weights = RandomWeights(self.dtype, kernels.device)

    def seconds(self, work: Callable[[], object]) -> float:
        """The median, after one run that is not counted."""
        times = []
        for _ in range(1 + self.options.repeats):
            started = time.perf_counter()
            work()
            if self.on_gpu:
                torch.cuda.synchronize(self.kernels.device)
            times.append(time.perf_counter() - started)
        return statistics.median(times[1:])

    def seconds_each(self, calls: list[Callable[[], object]]) -> float:
        """On a GPU they replay from one graph, so that Python's time is not counted."""

        def run() -> None:
            for call in calls:
                call()

        return self.seconds(self.kernels.capture(run) if self.on_gpu else run) / len(calls)

    def matmul(self) -> None:
        kernels = self.kernels
        print("\n| matrix | rows | Lockstep, µs | cuBLAS, µs | time against cuBLAS |")
        print("|---|---|---|---|---|")
        for name, (outputs, inputs) in matrices(self.config).items():
            copies = -(-COLD_BYTES // (outputs * inputs * self.dtype.itemsize))
            copies, turns = (min(copies, MOST_COPIES), 8) if self.on_gpu else (1, 1)
            plain = [self.weights.read(name, outputs, inputs) for _ in range(copies)]
            packed = [kernels.pack(Dense(weight)) for weight in plain]
            for rows in self.options.rows:
                x = kernels.new_activations(rows, inputs, self.dtype).normal_()
                out = kernels.new_activations(rows, outputs, self.dtype)
                ours = [partial(kernels.linear, x, matrix, out) for matrix in packed]
                result = torch.empty_like(out, memory_format=torch.contiguous_format)
                theirs = [partial(torch.mm, x, weight.T, out=result) for weight in plain]
                a, b = (1e6 * self.seconds_each(calls * turns) for calls in (ours, theirs))
                print(
                    f"| {name}, {outputs} × {inputs} | {rows} | {a:.1f} | {b:.1f} | {a / b:.2f} |"
                )

    def decoding(self) -> None:
        ours, theirs = self.step_seconds(self.lockstep()), self.step_seconds(self.transformers())
        print("\n| batch | Lockstep, tokens/s | transformers, tokens/s | speed-up |")
        print("|---|---|---|---|")
        for batch in self.options.batches:
            a, b = batch / ours[batch], batch / theirs[batch]
            print(f"| {batch} | {a:.0f} | {b:.0f} | {a / b:.2f} |")
        if 1 in ours:
            sizes = {name: m * n for name, (m, n) in matrices(self.config).items()}
            read = sizes.pop("head") + self.config.layers * sum(sizes.values())
            rate = read * self.dtype.itemsize / ours[1]
            print(f"\nOne stream reads its weights at {rate / 1e9:.0f} GB/s.")
            if self.on_gpu:
                gpu = torch.cuda.get_device_properties(self.kernels.device)
                peak = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8  # From kHz, bits.
                print(f"That is {rate / peak:.0%} of the memory's {peak / 1e9:.0f} GB/s.")

    def step_seconds(self, generate: Generate) -> dict[int, float]:
        """By batch size. The time to the first token is taken off."""
        tokens = self.options.tokens
        return {
            batch: (
                self.seconds(partial(generate, batch, 1 + tokens))
                - self.seconds(partial(generate, batch, 1))
            )
            / tokens
            for batch in self.options.batches
        }

    def lockstep(self) -> Generate:
        """The whole engine, greedy and with no guesses."""
        options, most = self.options, max(self.options.batches)
        length = options.prompt + 1 + options.tokens
        decoder = Decoder(self.kernels, self.config, self.weights)
        models = Models(decoder, None, Capacity(length, most * pages_for(length)), "", "")
        settings = Settings(
            speculate="off",
            no_prefix_cache=True,
            max_num_seqs=most,
            max_num_batched_tokens=most * options.prompt,  # All prompts at once, like transformers.
        )
        engine = build_engine(models, settings)

        def generate(batch: int, tokens: int) -> None:
            for ids in self.prompts(batch).tolist():
                request = Request(tuple(ids), Sampling(temperature=0), max_tokens=tokens)
                engine.add(engine.accept(request))
            while engine.busy:
                for update in engine.step():
                    if update.error:
                        raise update.error

        return generate

    def transformers(self) -> Generate:
        """`generate` as it comes: greedy, with its default attention and cache."""
        config = LlamaConfig(
            vocab_size=self.config.vocab_size,
            hidden_size=self.config.hidden_size,
            intermediate_size=self.config.intermediate_size,
            num_hidden_layers=self.config.layers,
            num_attention_heads=self.config.heads,
            num_key_value_heads=self.config.kv_heads,
            head_dim=self.config.head_dim,
            tie_word_embeddings=self.config.tied_embeddings,
            max_position_embeddings=self.config.context_length,
            eos_token_id=None,
        )
        with self.kernels.device:
            model = AutoModelForCausalLM.from_config(config, dtype=self.dtype).eval()

        def generate(batch: int, tokens: int) -> None:
            ids = self.prompts(batch).to(self.kernels.device)
            mask = torch.ones_like(ids)
            model.generate(ids, attention_mask=mask, max_new_tokens=tokens, do_sample=False)

        return generate

    def prompts(self, batch: int) -> torch.Tensor:
        return torch.randint(self.config.vocab_size, (batch, self.options.prompt))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=SHAPES, default=["llama-3.1-8b", "llama-3.2-1b"])
    add("--device", default="cuda")
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    add("--rows", nargs="+", type=int, default=[1, 4, 16, 64, 128, 256, 1024, 4096])
    add("--batches", nargs="+", type=int, default=[1, 64])
    add("--prompt", type=int, default=128, help="tokens in each prompt")
    add("--tokens", type=int, default=128, help="tokens to time in each sequence")
    add("--repeats", type=int, default=5)
    options = parser.parse_args(arguments)

    kernels = load_kernels(options.device)
    for name in options.models:
        bench = Bench(kernels, SHAPES[name], options)
        chip = torch.cuda.get_device_name(kernels.device) if bench.on_gpu else "no GPU"
        print(f"\n## {name}, {options.dtype}, {kernels.name}, {chip}")
        self_test(kernels, bench.config, bench.dtype)
        bench.matmul()
        bench.decoding()


if __name__ == "__main__":
    try:
        main()
    except StartupError as error:
        raise SystemExit(str(error)) from None
