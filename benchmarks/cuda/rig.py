"""What the CUDA benchmarks share: the backend, the models' shapes and the clock."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.shapes import SHAPES, RandomWeights
from lockstep_generator.kernels import load_kernels
from lockstep_generator.kernels.matrix import Matrix
from lockstep_generator.kernels.sources import Dense, Quantized, split, take_outputs
from tests.support.quantized import random_source

_COLD_BYTES = 2**29  # Copies of a weight are read in turn until they are this much, to defeat L2.
_MOST_COPIES = 128
_DISTINCT_OUTPUTS = 257  # Of a random quantized weight, which is quicker to make than all.
_LEAST_CALLS = 16  # In one timed graph, so that launching it counts for little.


def llama_config(model: str) -> dict[str, Any]:
    """The model's shape in the keys of a Llama's config.json."""
    shape = SHAPES[model]
    attention, mlp = shape.layers[0].mixer, shape.layers[0].feed_forward
    return {
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.hidden_size,
        "intermediate_size": mlp.intermediate_size,
        "num_hidden_layers": len(shape.layers),
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "tie_word_embeddings": shape.embedding.tied,
    }


class Projection(NamedTuple):
    """One of a model's matmuls, with the epilogue that it has in the decoder."""

    name: str
    outputs: int
    inputs: int
    gated: bool = False
    float32: bool = False  # Whether its result is; else it has the weights' dtype.
    add: bool = False

    @property
    def weight_rows(self) -> int:
        return self.outputs * (1 + self.gated)

    def __str__(self) -> str:
        return f"{self.name}, {self.weight_rows} × {self.inputs}"


def projections(model: str) -> list[Projection]:
    """Those of a layer, and last the head."""
    config = llama_config(model)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    return [
        Projection("qkv", queries + 2 * keys, hidden),
        Projection("attention out", hidden, queries, float32=True, add=True),
        Projection("gate and up", inner, hidden, gated=True),
        Projection("down", hidden, inner, float32=True, add=True),
        Projection("head", config["vocab_size"], hidden, float32=True),
    ]


def quantized_projections(model: str) -> list[Projection]:
    """The widest and the deepest of a layer, with whole blocks of inputs, as K-quants need."""
    return [it._replace(inputs=it.inputs + -it.inputs % 256) for it in projections(model)[2:4]]


def quantized_weight(form: str, outputs: int, inputs: int, device: torch.device) -> Quantized:
    few: Quantized = random_source(form, _DISTINCT_OUTPUTS, inputs)
    moved: dict[str, Any] = {k: v.to(device) for k, v in vars(few).items() if torch.is_tensor(v)}
    picks = torch.arange(outputs, device=device) % _DISTINCT_OUTPUTS
    return take_outputs(replace(few, **moved), picks)


class Rig:
    """The backend on a GPU, or under TRITON_INTERPRET=1 on the host, where times mean nothing."""

    def __init__(self, device: str = "cuda", dtype: str = "bfloat16", repeats: int = 1) -> None:
        self.kernels, self.dtype = load_kernels(device), getattr(torch, dtype)
        self.device, self._repeats = self.kernels.device, repeats
        self.on_gpu = self.device.type == "cuda"
        self.weights = RandomWeights(self.dtype, self.device)
        if not self.on_gpu:
            import pytest

            from tests.generator.cuda.interpreter import mend

            mend(pytest.MonkeyPatch())

    def __str__(self) -> str:
        chip = "no GPU, so the times mean nothing"
        if self.on_gpu:
            chip = torch.cuda.get_device_name(self.device)
        return f"{str(self.dtype).removeprefix('torch.')}, {self.kernels.name}, {chip}"

    def seconds(self, work: Callable[[], object]) -> float:
        """The median of the repeats. The caller has warmed `work` up."""
        times = []
        for _ in range(self._repeats):
            self._wait()
            started = time.perf_counter()
            work()
            self._wait()
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    def microseconds_each(self, calls: Sequence[Callable[[], object]]) -> float:
        """On a GPU the calls replay from one graph, so that Python's time is not counted."""
        if self.on_gpu:
            calls = [*calls] * -(-_LEAST_CALLS // len(calls))

        def run() -> None:
            for call in calls:
                call()

        if self.on_gpu:
            run = self.kernels.capture(run)
            run()
        return 1e6 * self.seconds(run) / len(calls)

    def weight(self, projection: Projection) -> Tensor:
        return self.weights.read(projection.name, projection.weight_rows, projection.inputs)

    def cold_weights(self, projection: Projection) -> list[Tensor]:
        size = projection.weight_rows * projection.inputs * self.dtype.itemsize
        return [self.weight(projection) for _ in range(self.cold_copies(size))]

    def cold_copies(self, size: int) -> int:
        return min(-(-_COLD_BYTES // size), _MOST_COPIES) if self.on_gpu else 1

    def pack_quantized(self, projection: Projection, form: str) -> Matrix:
        weight = quantized_weight(form, projection.weight_rows, projection.inputs, self.device)
        if not projection.gated:
            return self.kernels.pack(weight)
        gate, up = split(weight, [projection.outputs] * 2)
        return self.kernels.pack(up, gate=gate)

    def pack(self, projection: Projection, weight: Tensor) -> Matrix:
        if not projection.gated:
            return self.kernels.pack(Dense(weight))
        gate, up = weight.chunk(2)
        return self.kernels.pack(Dense(up), gate=Dense(gate))

    def inputs(self, projection: Projection, rows: int) -> Tensor:
        return self.kernels.new_activations(rows, projection.inputs, self.dtype).normal_()

    def outputs(self, projection: Projection, rows: int) -> Tensor:
        dtype = torch.float32 if projection.float32 else self.dtype
        return self.kernels.new_activations(rows, projection.outputs, dtype)

    def product(self, projection: Projection, x: Tensor, matrix: Matrix) -> Tensor:
        """The result's bytes, still on the device. What the kernel fails to write shows."""
        out = self.outputs(projection, len(x)).fill_(1 if projection.add else torch.nan)
        self.kernels.linear(x, matrix, out, add=projection.add)
        return out.contiguous().view(torch.uint8)

    def _wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)
