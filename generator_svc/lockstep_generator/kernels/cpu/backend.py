"""The kernel interface on a CPU: turns tensors into launches."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from lockstep_generator.data.slots import PAGE_SIZE
from lockstep_generator.kernels.cpu import attention, matmul, rowwise, sampling, scoring
from lockstep_generator.kernels.cpu.compiler import check_cpu, plain
from lockstep_generator.kernels.cpu.lora_launches import NO_LORA, LoraLaunches, new_stack
from lockstep_generator.kernels.cpu.machine import free_memory, usable_cores
from lockstep_generator.kernels.cpu.packing import Packer
from lockstep_generator.kernels.cpu.panels import STREAMS, outputs_a_panel
from lockstep_generator.kernels.cpu.quantized.dot import usable_instruction_sets
from lockstep_generator.kernels.cpu.quantized.launches import QuantizedLaunches
from lockstep_generator.kernels.cpu.staging import Staging
from lockstep_generator.kernels.cpu.team import Launch, Program, Team
from lockstep_generator.kernels.cpu.tiles import HEIGHT, WIDTH
from lockstep_generator.kernels.cpu.vectors import LANES
from lockstep_generator.kernels.interface import (
    Activation,
    HeadNorms,
    Kernels,
    KVCache,
    Matrix,
    Rows,
    Scores,
    Slots,
)
from lockstep_generator.kernels.lora import Lora, LoraLimits, LoraStack
from lockstep_generator.kernels.sources import WeightSource

_PREFETCH_BYTES, _L1_BLOCK_BYTES, _L2_BLOCK_BYTES = 2**10, 2**14, 2**17


class CpuKernels(Kernels):
    device = torch.device("cpu")
    name = "cpu-1"
    quantizes_drafts = True

    def __init__(self, threads: int | None = None, instruction_set: str | None = None) -> None:
        """`instruction_set` is for quantized weights: by default, the fastest that the CPU has."""
        check_cpu()
        self._team = Team(threads or usable_cores())
        self._packer = Packer(self._team)
        self._recording: list[Launch] | None = None
        self._staging = Staging()  # For a matmul's input, in the order in which it is read.
        instruction_set = instruction_set or usable_instruction_sets()[0]
        self._quantized = QuantizedLaunches(self._team, instruction_set, self._staging)
        self._lora = LoraLaunches(self._team)
        self._ones = torch.ones(WIDTH, dtype=torch.float32)

    def free_memory(self) -> int:
        return free_memory()

    def cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32 if weights == torch.float32 else torch.float16

    def new_cache(self, pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> KVCache:
        # Never touched, so a page takes memory only once it is used. The spare one is for loads
        # that run past a head's last dimension.
        keys, values = torch.empty(2, kv_heads, pages + 1, PAGE_SIZE * head_dim, dtype=dtype)
        return KVCache(keys, values, kv_heads, head_dim)

    def new_activations(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        # Padded for loads past the end, to an odd number of cache lines so that rows do not
        # evict each other.
        lines = (width + WIDTH) // 16 + 1 | 1
        return torch.empty(rows, lines * 16, dtype=torch.float32)[:, :width]

    def pack(
        self,
        weight: WeightSource,
        *,
        gate: WeightSource | None = None,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        into: Matrix | None = None,
    ) -> Matrix:
        return self._packer.pack(weight, gate, bias, activation, into)

    def lora_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def new_lora(
        self, matrix: Matrix, widths: list[int], limits: LoraLimits, dtype: torch.dtype
    ) -> LoraStack:
        return new_stack(matrix, widths, limits)

    def embed(
        self,
        table: Matrix,
        slots: Slots,
        rows: Rows,
        out: Tensor,
        scale: float = 1.0,
        learned: Tensor | None = None,
    ) -> None:
        tokens = (*_strided(slots.tokens), rows.slots, rows.positions)
        results = (float(scale), *_optional(learned, self._ones), *_strided(out))
        if table.encoding:
            self._launch(self._quantized.embed(table, len(rows), tokens, results))
            return
        weights = (*_strided(table.data), table.outputs, table.inputs)
        self._launch(Launch(matmul.embed, len(rows), (*tokens, *weights, *results)))

    def embed_lora(
        self, lora: Lora, slots: Slots, rows: Rows, out: Tensor, by_position: bool = False
    ) -> None:
        self._launch(self._lora.embed(lora, slots, rows, out, by_position))

    def pick(self, x: Tensor, picks: Tensor, out: Tensor) -> None:
        arguments = (*_strided(x), picks, x.shape[1], *_strided(out))
        self._launch(Launch(rowwise.pick, len(out), arguments, grain=16))

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, *, add: bool = False
    ) -> None:
        arguments = (*_strided(x), x.shape[1], weight, float(epsilon), int(add), *_strided(out))
        self._launch(Launch(rowwise.rms_norm, len(out), arguments, grain=16))

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor
    ) -> None:
        arguments = (*_strided(x), x.shape[1], weight, bias, float(epsilon), *_strided(out))
        self._launch(Launch(rowwise.layer_norm, len(out), arguments, grain=16))

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool = False, lora: Lora | None = None
    ) -> None:
        (rows, outputs), expand = out.shape, NO_LORA
        if lora:
            shrink, expand = self._lora.shrink(x, lora)
            self._launch(shrink)
        mode = matmul.GATE if matrix.gated else matmul.ADD if add else matmul.WRITE
        activation = matmul.ACTIVATIONS[matrix.activation]
        finish = (*expand, *_optional(matrix.bias, self._ones), activation, mode)
        if matrix.encoding:
            for launch in self._quantized.linear(x, matrix, outputs, (*finish, *_strided(out))):
                self._launch(launch)
            return
        panels = -(-outputs // plain(outputs_a_panel)(matrix.gated))
        row_bytes = WIDTH * matrix.data.element_size()
        tiles = -(-rows // HEIGHT)
        work = matrix.inputs * row_bytes * tiles
        blocking = _blocking(rows, matrix.inputs, row_bytes)
        weights = (matrix.inputs, *_strided(matrix.data), *blocking)
        arguments = (
            self._interleaved(x, tiles),
            rows,
            tiles,
            *weights,
            *finish,
            *_strided(out),
            outputs,
        )
        grain = self._team.grain(panels, work)
        self._launch(Launch(matmul.linear, panels, arguments, grain, rows * WIDTH, matrix.data))

    def attention(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: KVCache,
        slots: Slots,
        rows: Rows,
        out: Tensor,
        window: int | None = None,
        scale: float | None = None,
        norms: HeadNorms | None = None,
    ) -> None:
        heads, head_dim = cache.kv_heads, cache.head_dim
        group = out.shape[1] // (heads * head_dim)
        shared = (
            *(*_strided(qkv), len(rows), rows.slots, rows.positions, *_strided(slots.pages)),
            *(cache.keys, *_strided(cache.values), heads, group, head_dim),
        )
        norming = (norms.weights, 1, float(norms.epsilon)) if norms else (self._ones, 0, 0.0)
        storing = (*shared, rotary, float(scale or head_dim**-0.5), *norming)
        grain = self._team.grain(heads, len(rows) * head_dim * 64)
        self._launch(Launch(attention.rotate_and_store, heads, storing, grain))

        items = heads * -(-len(rows) // attention.ROWS_AN_ITEM)
        reach = window or len(rotary)
        arguments = (*shared, reach, attention.score_stride(len(rotary)), *_strided(out))
        scratch = attention.scratch_size(len(rotary), head_dim)
        grain = max(1, items // (8 * self._team.size))
        self._launch(Launch(attention.attend, items, arguments, grain, scratch))

    def sample(
        self, logits: Tensor, slots: Slots, rows: Rows, ids: Tensor, margins: Tensor
    ) -> None:
        size = logits.shape[1]
        arguments = (*_strided(logits), size, rows.slots, rows.positions, slots, ids, margins)
        self._launch(Launch(sampling.sample, len(rows), arguments, 1, 2 * (size + 2 * LANES)))

    def append(self, ids: Tensor, slots: Slots, rows: Rows) -> None:
        arguments = (ids, rows.slots, rows.positions, *_strided(slots.tokens))
        self._launch(Launch(sampling.append, len(rows), arguments, grain=len(rows)))

    def next_ids(self, slots: Slots, rows: Rows, ids: Tensor) -> None:
        arguments = (ids, rows.slots, rows.positions, *_strided(slots.tokens))
        self._launch(Launch(sampling.next_ids, len(rows), arguments, grain=len(rows)))

    def scale_prompt_logits(self, logits: Tensor, slots: Slots, rows: Rows) -> None:
        arguments = (*_strided(logits), logits.shape[1], rows.slots, rows.positions, slots)
        self._launch(Launch(scoring.scale_prompt_logits, len(rows), arguments))

    def score(self, logits: Tensor, ids: Tensor, alternatives: Tensor, out: Scores) -> None:
        results = (out.logprobs, out.ranks, out.top_ids, *_strided(out.top_logprobs))
        arguments = (*_strided(logits), logits.shape[1], ids, alternatives, *results)
        self._launch(Launch(scoring.score, len(logits), arguments))

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        self._recording = []
        try:
            run()
            return functools.partial(self._team.run, Program(self._recording))
        finally:
            self._recording = None

    def close(self) -> None:
        self._team.close()

    def _launch(self, launch: Launch) -> None:
        if self._recording is None:
            self._team.run(Program([launch]))
        else:
            self._recording.append(launch)

    def _interleaved(self, x: Tensor, tiles: int) -> Tensor:
        rows, inputs = x.shape
        if rows == 1:
            return x
        tiled = self._staging(x.numel())
        self._launch(Launch(matmul.interleave, tiles, (*_strided(x), rows, tiles, inputs, tiled)))
        return tiled


def _blocking(rows: int, inputs: int, row_bytes: int) -> tuple[int, int]:
    """`linear`'s block and prefetch distance.

    A few rows are bound by memory, and prefetch close ahead. Many are bound by arithmetic, and take
    large blocks, to save their sums seldom. One tile reads each weight once, so it needs no blocks.
    """
    if rows <= HEIGHT:
        return inputs, _PREFETCH_BYTES // row_bytes * WIDTH
    block = (_L1_BLOCK_BYTES if rows < 2 * HEIGHT else _L2_BLOCK_BYTES) // row_bytes
    return block, block // STREAMS * WIDTH


def _optional(tensor: Tensor | None, unread: Tensor) -> tuple[Tensor, int]:
    """A pointer and whether it counts. `unread` has the same type, so one kernel serves both."""
    return (unread, 0) if tensor is None else (tensor, 1)


def _strided(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor, tensor.stride(0)
