"""The kernel interface on a CPU: turns tensors into launches."""

from collections.abc import Callable

import torch
from torch import Tensor

from lockstep_generator.data.slots import PAGE_SIZE
from lockstep_generator.kernels.cpu import (
    attention,
    delta_net,
    interleaving,
    matmul,
    rowwise,
    sampling,
    scoring,
)
from lockstep_generator.kernels.cpu.activations import ACTIVATIONS
from lockstep_generator.kernels.cpu.compiler import check_cpu, plain
from lockstep_generator.kernels.cpu.expert_launches import ExpertLaunches
from lockstep_generator.kernels.cpu.lora_launches import NO_LORA, LoraLaunches, new_stack
from lockstep_generator.kernels.cpu.machine import free_memory, usable_cores
from lockstep_generator.kernels.cpu.packing import Packer
from lockstep_generator.kernels.cpu.panels import outputs_a_panel
from lockstep_generator.kernels.cpu.quantized.dot import usable_instruction_sets
from lockstep_generator.kernels.cpu.quantized.launches import QuantizedLaunches
from lockstep_generator.kernels.cpu.recorder import Recorder
from lockstep_generator.kernels.cpu.staging import Staging
from lockstep_generator.kernels.cpu.team import Argument, Launch, Team, strided
from lockstep_generator.kernels.cpu.tiles import HEIGHT, WIDTH
from lockstep_generator.kernels.cpu.vectors import LANES
from lockstep_generator.kernels.interface import (
    PLAIN_ATTENTION,
    AttentionOptions,
    Kernels,
    KVCache,
    Rows,
    Scores,
    Slots,
)
from lockstep_generator.kernels.lora import Lora, LoraLimits, LoraStack
from lockstep_generator.kernels.matrix import Activation, Matrix
from lockstep_generator.kernels.recurrence import DeltaShape, DeltaWeights
from lockstep_generator.kernels.routing import Router, Routing
from lockstep_generator.kernels.sources import WeightSource


class CpuKernels(Kernels):
    device = torch.device("cpu")
    name = "cpu-1"
    quantizes_drafts = True

    def __init__(self, threads: int | None = None, instruction_set: str | None = None) -> None:
        """`instruction_set` is for quantized weights: by default, the fastest that the CPU has."""
        check_cpu()
        self._team = Team(threads or usable_cores())
        self._packer = Packer(self._team)
        self._recorder = Recorder(self._team)
        self._launch = self._recorder.launch
        self._staging = Staging()  # For a matmul's input, in the order in which it is read.
        instruction_set = instruction_set or usable_instruction_sets()[0]
        self._quantized = QuantizedLaunches(self._team, instruction_set, self._staging)
        self._lora = LoraLaunches(self._team)
        self._experts = ExpertLaunches(self._team, self._quantized, self._staging)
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
        first_id: int = 0,
    ) -> None:
        tokens = (*strided(slots.tokens), rows.slots, rows.positions, first_id)
        results = (float(scale), *_optional(learned, self._ones), *strided(out))
        if table.encoding:
            self._launch(self._quantized.embed(table, len(rows), tokens, results))
            return
        weights = (*strided(table.data), table.outputs, table.inputs)
        self._launch(Launch(matmul.embed, len(rows), (*tokens, *weights, *results)))

    def embed_lora(
        self, lora: Lora, slots: Slots, rows: Rows, out: Tensor, by_position: bool = False
    ) -> None:
        self._launch(self._lora.embed(lora, slots, rows, out, by_position))

    def pick(self, x: Tensor, picks: Tensor, out: Tensor) -> None:
        arguments = (*strided(x), picks, x.shape[1], *strided(out))
        self._launch(Launch(rowwise.pick, len(out), arguments, grain=16))

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, *, add: bool = False
    ) -> None:
        arguments = (*strided(x), x.shape[1], weight, float(epsilon), int(add), *strided(out))
        self._launch(Launch(rowwise.rms_norm, len(out), arguments, grain=16))

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor
    ) -> None:
        arguments = (*strided(x), x.shape[1], weight, bias, float(epsilon), *strided(out))
        self._launch(Launch(rowwise.layer_norm, len(out), arguments, grain=16))

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool = False, lora: Lora | None = None
    ) -> None:
        (rows, outputs), expand = out.shape, NO_LORA
        if lora:
            shrink, expand = self._lora.shrink(x, lora)
            self._launch(shrink)
        finish = (*expand, *self._finish(matrix, add))
        if matrix.encoding:
            self._launch(*self._quantized.linear(x, matrix, outputs, (*finish, *strided(out))))
            return
        panels = -(-outputs // plain(outputs_a_panel)(matrix.gated))
        row_bytes = WIDTH * matrix.data.element_size()
        tiles = -(-rows // HEIGHT)
        work = matrix.inputs * row_bytes * tiles
        blocking = plain(matmul.blocking)(rows, matrix.inputs, row_bytes)
        weights = (matrix.inputs, *strided(matrix.data), *blocking)
        arguments = (
            self._interleaved(x, tiles),
            rows,
            tiles,
            *weights,
            *finish,
            *strided(out),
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
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> None:
        heads, head_dim, norms = cache.kv_heads, cache.head_dim, options.norms
        group = out.shape[1] // (heads * head_dim)
        shared = (
            *(*strided(qkv), len(rows), rows.slots, rows.positions, *strided(slots.pages)),
            *(cache.keys, *strided(cache.values), heads, group, head_dim),
        )
        norming = (norms.weights, 1, float(norms.epsilon)) if norms else (self._ones, 0, 0.0)
        storing = (*shared, *strided(rotary), float(options.scale or head_dim**-0.5), *norming)
        grain = self._team.grain(heads, len(rows) * head_dim * 64)
        self._launch(Launch(attention.rotate_and_store, heads, storing, grain))

        items = heads * -(-len(rows) // attention.ROWS_AN_ITEM)
        softmax = float(options.cap or 0), *_optional(options.sinks, self._ones)
        reach = options.window or len(rotary)
        arguments = (*shared, reach, *softmax, attention.score_stride(len(rotary)), *strided(out))
        scratch = attention.scratch_size(len(rotary), head_dim)
        grain = max(1, items // (8 * self._team.size))
        self._launch(Launch(attention.attend, items, arguments, grain, scratch))

    def delta_net(
        self,
        projected: Tensor,
        shape: DeltaShape,
        weights: DeltaWeights,
        epsilon: float,
        states: Tensor,
        slots: Slots,
        rows: Rows,
        out: Tensor,
    ) -> None:
        self._launch(delta_net.launch(projected, shape, weights, epsilon, states, slots, rows, out))

    def route(self, logits: Tensor, router: Router, bias: Tensor | None, out: Routing) -> None:
        self._launch(*self._experts.route(logits, router, _optional(bias, self._ones), out))

    def expert_linear(
        self, x: Tensor, matrix: Matrix, routing: Routing, out: Tensor, *, by_row: bool = False
    ) -> None:
        self._launch(*self._experts.linear(x, by_row, matrix, routing, self._finish(matrix), out))

    def combine(self, results: Tensor, routing: Routing, out: Tensor) -> None:
        self._launch(self._experts.combine(results, routing, out))

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        arguments = (*strided(x), x.shape[1], *strided(gate), int(gate.shape[1] == 1))
        self._launch(Launch(rowwise.sigmoid_gate, len(x), arguments, grain=8))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._launch(Launch(rowwise.soft_cap, len(x), (*strided(x), x.shape[1], float(cap))))

    def sample(
        self, logits: Tensor, slots: Slots, rows: Rows, ids: Tensor, margins: Tensor
    ) -> None:
        size = logits.shape[1]
        arguments = (*strided(logits), size, rows.slots, rows.positions, slots, ids, margins)
        self._launch(Launch(sampling.sample, len(rows), arguments, 1, 2 * (size + 2 * LANES)))

    def append(self, ids: Tensor, slots: Slots, rows: Rows) -> None:
        arguments = (ids, rows.slots, rows.positions, *strided(slots.tokens))
        self._launch(Launch(sampling.append, len(rows), arguments, grain=len(rows)))

    def next_ids(self, slots: Slots, rows: Rows, ids: Tensor) -> None:
        arguments = (ids, rows.slots, rows.positions, *strided(slots.tokens))
        self._launch(Launch(sampling.next_ids, len(rows), arguments, grain=len(rows)))

    def scale_prompt_logits(self, logits: Tensor, slots: Slots, rows: Rows) -> None:
        arguments = (*strided(logits), logits.shape[1], rows.slots, rows.positions, slots)
        self._launch(Launch(scoring.scale_prompt_logits, len(rows), arguments))

    def score(self, logits: Tensor, ids: Tensor, alternatives: Tensor, out: Scores) -> None:
        results = (out.logprobs, out.ranks, out.top_ids, *strided(out.top_logprobs))
        arguments = (*strided(logits), logits.shape[1], ids, alternatives, *results)
        self._launch(Launch(scoring.score, len(logits), arguments))

    def enqueue(self, operation: Callable[[], object]) -> None:
        self._recorder.enqueue(operation)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        return self._recorder.capture(run)

    def close(self) -> None:
        self._team.close()

    def _finish(self, matrix: Matrix, add: bool = False) -> tuple[Argument, ...]:
        """What a matmul does with its sums."""
        mode = matmul.GATE if matrix.gated else matmul.ADD if add else matmul.WRITE
        return *_optional(matrix.bias, self._ones), ACTIVATIONS[matrix.activation], mode

    def _interleaved(self, x: Tensor, tiles: int) -> Tensor:
        rows, inputs = x.shape
        if rows == 1:
            return x
        tiled = self._staging(x.numel())
        arguments = *strided(x), rows, tiles, inputs, tiled
        self._launch(Launch(interleaving.interleave, tiles, arguments, 1, interleaving.SCRATCH))
        return tiled


def _optional(tensor: Tensor | None, unread: Tensor) -> tuple[Tensor, int]:
    """A pointer and whether it counts. `unread` has the same type, so one kernel serves both."""
    return (unread, 0) if tensor is None else (tensor, 1)
