"""Quantizes a checkpoint's matrices as they are read, in blocks of 32 with float16 scales.

The result enters the fingerprint, so it must be the same on every CPU and with any number of
threads. Each step is therefore a single IEEE operation on each value, or a sum in a fixed order.
"""

from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep_generator.kernels.sources import CHUNK, Grouped, WeightSource
from lockstep_generator.models.blocks.attention import AttentionConfig
from lockstep_generator.models.blocks.experts import ExpertsConfig
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.models.formats.checkpoint import Stack
from lockstep_generator.models.formats.stored import StoredCheckpoint

_VALUES_AT_ONCE = 2**18  # Bounds the float32 copy that each thread makes.
# For 4 bits: where a block's largest weight may land. The codes run from -8 to 7.
_LANDINGS = (-8.0, -7.0, -7.25, -7.5, -7.75, -8.25, -8.5, -8.75)
_LANES = 64  # Blocks that are searched side by side, so that the loops vectorize in a fixed order.


class QuantizingCheckpoint(StoredCheckpoint):
    """Another checkpoint, in `bits` bits. Vectors, positions and routers stay as they are."""

    def __init__(
        self, stored: StoredCheckpoint, config: ModelConfig, bits: int, threads: int | None = None
    ) -> None:
        self._stored, self._bits, self._threads = stored, bits, threads
        sensitive = _sensitive_weights(config)
        self._in_8_bits = tuple(sensitive)
        routers = (name for it in config.blocks(ExpertsConfig) for name in it.names.router)
        self._routers = tuple(f".{name}.weight" for name in routers)
        values = (stored.parameters * bits + sum(sensitive.values()) * (8 - bits)) // 8
        super().__init__(
            stored.name,
            stored.dtype,
            parameters=stored.parameters,
            weight_bytes=values + 2 * stored.parameters // CHUNK,
            quantization=f"int{bits}",
        )

    def __contains__(self, key: str) -> bool:
        return key in self._stored

    def differ(self, key: str, other: str) -> bool:
        return self._stored.differ(key, other)

    def read(self, key: str, *shape: int) -> Tensor:
        return self._hashed(self._stored.read(key, *shape))

    def matrix(self, key: str, outputs: int, inputs: int, transposed: bool = False) -> WeightSource:
        weight = self._stored.matrix(key, outputs, inputs, transposed)
        if key.endswith(self._routers):  # A small error there picks another expert.
            return self._hashed(weight)
        bits = 8 if key.endswith(self._in_8_bits) else self._bits
        return self._hashed(quantize(weight.values, bits, self._threads))

    def stack(self, key: str, form: Stack) -> list[WeightSource]:
        parts = self._stored.stack(key, form)
        return [self._hashed(quantize(it.values, self._bits, self._threads)) for it in parts]


def _sensitive_weights(config: ModelConfig) -> dict[str, int]:
    """Those that lose the most at 4 bits, and so keep 8: the embedding, the head, and the value
    projection where it is stored apart. Their parameters, by how their keys end."""
    embedding, table = config.embedding, config.vocab_size * config.hidden_size
    sizes = dict.fromkeys(embedding.head, 0) | {embedding.tokens: table}
    sizes[embedding.head[0]] = 0 if embedding.tied else table
    for index, layer in enumerate(config.layers):
        if isinstance(layer.mixer, AttentionConfig) and len(layer.mixer.qkv) == 3:
            name = f"{config.layout.layers}.{index}.{layer.mixer.qkv[2]}"
            sizes[name] = layer.mixer.kv_heads * layer.mixer.head_dim * config.hidden_size
    return {f"{name}.weight": size for name, size in sizes.items()}


def quantize(weight: Tensor, bits: int, threads: int | None = 1) -> Grouped:
    """Symmetric round-to-nearest, of an [outputs, inputs] weight."""
    outputs, inputs = weight.shape
    values = torch.empty(outputs, inputs, dtype=torch.int8)
    scales = torch.empty(outputs, -(-inputs // CHUNK), dtype=torch.float16)
    step = max(1, _VALUES_AT_ONCE // inputs)

    def write(first: int) -> None:
        these = slice(first, first + step)
        rows = torch.nn.functional.pad(weight[these].float(), (0, -inputs % CHUNK))
        codes, its_scales = _quantize_blocks(rows.reshape(-1, CHUNK), bits)
        values[these] = codes.view(len(rows), -1)[:, :inputs]
        scales[these] = its_scales.view(len(rows), -1)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(write, range(0, outputs, step)))
    return Grouped(values, scales, bits, CHUNK)


def _quantize_blocks(blocks: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    if bits == 8:
        scales, low, high = blocks.abs().amax(dim=1) * (1 / 127), -127, 127
    else:
        scales, low, high = torch.empty(len(blocks), dtype=torch.float32), -8, 7
        _search_scales(blocks.numpy(), scales.numpy())
    scales = scales.half()
    # Against the scale as it is kept. A scale of 0 gives NaNs here, where any value would do.
    codes = (blocks / scales.float()[:, None]).nan_to_num_(0).round_().clamp_(low, high)
    return codes, scales


@numba.njit(nogil=True, error_model="numpy")  # type: ignore[untyped-decorator]
def _search_scales(blocks: NDArray[np.float32], scales: NDArray[np.float32]) -> None:
    """For each landing, round the block and fit a scale by least squares. Keep the best.

    The scale takes the sign that gives the largest weight the longer side of the codes.
    """
    zero, low, high = np.float32(0), np.float32(-8), np.float32(7)
    x = np.zeros((CHUNK, _LANES), np.float32)
    largest, best = np.zeros(_LANES, np.float32), np.zeros(_LANES, np.float32)
    xq, qq = np.zeros(_LANES, np.float32), np.zeros(_LANES, np.float32)
    for first in range(0, len(blocks), _LANES):
        count = min(_LANES, len(blocks) - first)
        for j in range(count):
            largest[j], best[j] = zero, zero
            for k in range(CHUNK):
                x[k, j] = blocks[first + j, k]
        for k in range(CHUNK):
            for j in range(count):
                is_larger = abs(x[k, j]) > abs(largest[j]) or np.isnan(x[k, j])
                largest[j] = x[k, j] if is_larger else largest[j]
        for j in range(count):
            scales[first + j] = largest[j] / low  # Stays only if that is 0, infinite or NaN.
        for k in range(CHUNK):
            for j in range(count):
                x[k, j] /= largest[j]
        for landing in _LANDINGS:
            for j in range(count):
                xq[j], qq[j] = zero, zero
            for k in range(CHUNK):
                for j in range(count):
                    q = min(max(np.rint(x[k, j] * np.float32(landing)), low), high)
                    xq[j] += q * x[k, j]
                    qq[j] += q * q
            for j in range(count):
                fitted = xq[j] / qq[j]
                if fitted * xq[j] > best[j]:  # What the fit takes off the squared error.
                    best[j], scales[first + j] = fitted * xq[j], fitted * largest[j]
