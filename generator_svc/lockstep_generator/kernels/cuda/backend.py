"""The kernel interface on a GPU: turns tensors into launches, which neither allocate nor wait."""

import itertools
from collections.abc import Callable, Iterator

import torch
import triton
from torch import Tensor

from lockstep_generator.data.slots import PAGE_SIZE
from lockstep_generator.kernels.cuda import (
    delta_net,
    packing,
    processing,
    quantized,
    rowwise,
    sampling,
    scoring,
    tiles,
    truncation,
)
from lockstep_generator.kernels.cuda.attention_launches import Attention
from lockstep_generator.kernels.cuda.device import Device, power_of_two, strided
from lockstep_generator.kernels.cuda.experts import Experts
from lockstep_generator.kernels.cuda.linear import Linear
from lockstep_generator.kernels.cuda.lora import embed_lora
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

_NUMERICS_VERSION = 2
_SCRATCH_BYTES = 136 * 2**20  # Enough to sample 128 rows of 2¹⁷ ids at a time.
_SLICE = 4096  # Of a row of logits, what one program takes. Changes the numerics of `score`.


class CudaKernels(Kernels):
    # Among them is every number of rows at which `tiles` chooses another tile.
    graph_sizes = (1, 4, 16, 32, 64, 128, 192, 256, 384, 512)
    asynchronous = True
    logit_rows = 512
    step_tokens = 2048
    cache_share = 0.9

    def __init__(self, device: Device) -> None:
        self.device, self._device, self._launch = device.memory, device, device.launch
        self.name = f"cuda-{_NUMERICS_VERSION}-{device.architecture}-triton{triton.__version__}"
        # Graphs hold their addresses, so they never grow. No call reads what another left there.
        self._scratch = torch.empty(_SCRATCH_BYTES, dtype=torch.uint8, device=self.device)
        # For `last_to_arrive`: one for each panel of a matmul, or for each row of logits.
        counters = max(tiles.ENOUGH_PROGRAMS, self.logit_rows)
        self._arrivals = torch.zeros(counters, dtype=torch.int32, device=self.device)
        self._linear = Linear(device, self._scratch, self._arrivals)
        self._attention, self._experts = Attention(device, self._scratch), Experts(device)

    def free_memory(self) -> int:
        return self._device.free_memory()

    def cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def new_cache(self, pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> KVCache:
        shape = 2, pages, kv_heads, PAGE_SIZE, head_dim
        keys, values = torch.empty(shape, dtype=dtype, device=self.device)
        return KVCache(keys, values, kv_heads, head_dim)

    def new_activations(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        # Every row is aligned, so a slice of rows takes the same compiled kernel as the whole.
        return torch.empty(rows, _round_up(width, 16), dtype=dtype, device=self.device)[:, :width]

    def pack(
        self,
        weight: WeightSource,
        *,
        gate: WeightSource | None = None,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        into: Matrix | None = None,
    ) -> Matrix:
        return packing.pack(self.device, weight, gate, bias, activation, into)

    def lora_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def new_lora(
        self, matrix: Matrix, widths: list[int], limits: LoraLimits, dtype: torch.dtype
    ) -> LoraStack:
        return packing.new_lora(matrix, widths, limits, dtype)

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
        weights, stride, tables, layout = packing.arguments(table)
        self._launch(
            quantized.embed_quantized if layout else rowwise.embed,
            (len(rows),),
            *(*strided(slots.tokens), rows.slots, rows.positions, first_id),
            *(weights, stride, table.outputs, table.inputs),
            *(None if scale == 1 else float(scale), learned, *strided(out)),
            *((tables, table.order, layout) if layout else ()),
            **_whole_row(table.inputs),
        )

    def embed_lora(
        self, lora: Lora, slots: Slots, rows: Rows, out: Tensor, by_position: bool = False
    ) -> None:
        stack, tokens = lora.stack, None if by_position else slots.tokens
        self._launch(
            embed_lora,
            (len(rows),),
            *(tokens, slots.tokens.stride(0), rows.slots, rows.positions, lora.adapters),
            *(stack.ranks, stack.max_rank, stack.a, stack.a.stride(2), stack.inputs, stack.b),
            *(out.shape[1], *strided(out)),
            **_whole_row(out.shape[1]),
        )

    def pick(self, x: Tensor, picks: Tensor, out: Tensor) -> None:
        arguments = *strided(x), picks, x.shape[1], *strided(out)
        self._launch(rowwise.pick, (len(out),), *arguments, **_whole_row(x.shape[1]))

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, *, add: bool = False
    ) -> None:
        self._norm(x, weight, None, epsilon, out, add)

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor
    ) -> None:
        self._norm(x, weight, bias, epsilon, out, add=False)

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool = False, lora: Lora | None = None
    ) -> None:
        self._linear(x, matrix, out, add, lora)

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
        self._attention(qkv, rotary, cache, slots, rows, out, options)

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
        delta_net.launch(self._device, projected, shape, weights, epsilon, states, slots, rows, out)

    def route(self, logits: Tensor, router: Router, bias: Tensor | None, out: Routing) -> None:
        self._experts.route(logits, router, bias, out)

    def expert_linear(
        self, x: Tensor, matrix: Matrix, routing: Routing, out: Tensor, *, by_row: bool = False
    ) -> None:
        self._experts.linear(x, by_row, matrix, routing, out)

    def combine(self, results: Tensor, routing: Routing, out: Tensor) -> None:
        self._experts.combine(results, routing, out)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        arguments = *strided(x), x.shape[1], *strided(gate), gate.shape[1] == 1
        self._launch(rowwise.sigmoid_gate, (len(x),), *arguments, **_whole_row(x.shape[1]))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        grid = len(x), -(-x.shape[1] // _SLICE)
        self._launch(rowwise.soft_cap, grid, *strided(x), x.shape[1], float(cap), BLOCK=_SLICE)

    def sample(
        self, logits: Tensor, slots: Slots, rows: Rows, ids: Tensor, margins: Tensor
    ) -> None:
        size = logits.shape[1]
        slices, options = _sliced(size)
        space = processing.allocate(self._scratch, slices, options["BLOCK"])
        tables = slots.tokens, slots.bias_ids, slots.stop_ids, slots.masks
        strides = [table.stride(0) for table in tables]
        for here, count in self._batches(len(rows), len(space.logits)):
            grid, common = (slices, count), (rows.slots[here], slots, space, self._arrivals, size)
            inputs = *common, *strided(logits[here])
            positions, results = rows.positions[here], (ids[here], margins[here])
            self._launch(processing.process, grid, *inputs, positions, *strides, **options)
            for by_mass, shift in itertools.product((0, 1), truncation.SHIFTS):
                self._launch(truncation.narrow, grid, *common, by_mass, shift, **options)
            self._launch(sampling.choose, grid, *inputs, *results, **options)

    def append(self, ids: Tensor, slots: Slots, rows: Rows) -> None:
        arguments = ids, rows.slots, rows.positions, *strided(slots.tokens)
        self._launch(rowwise.append, (len(rows),), *arguments, num_warps=1)

    def next_ids(self, slots: Slots, rows: Rows, ids: Tensor) -> None:
        arguments = ids, rows.slots, rows.positions, *strided(slots.tokens)
        self._launch(rowwise.next_ids, (len(rows),), *arguments, num_warps=1)

    def scale_prompt_logits(self, logits: Tensor, slots: Slots, rows: Rows) -> None:
        self._launch(
            scoring.scale_prompt_logits,
            (len(rows),),
            *(*strided(logits), logits.shape[1], rows.slots, rows.positions),
            *(slots.prompt_length, slots.prompt_temperature),
            BLOCK=_SLICE,
            num_warps=8,
        )

    def score(self, logits: Tensor, ids: Tensor, alternatives: Tensor, out: Scores) -> None:
        rows, size = logits.shape
        slices, options = _sliced(size)
        summaries = scoring.allocate(self._scratch, slices)
        for here, count in self._batches(rows, len(summaries.peaks)):
            self._launch(
                scoring.score,
                (slices, count),
                *(*strided(logits[here]), size, summaries, self._arrivals),
                *(ids[here], alternatives[here], out.logprobs[here], out.ranks[here]),
                *(out.top_ids[here], *strided(out.top_logprobs[here])),
                **options,
            )

    def enqueue(self, operation: Callable[[], object]) -> None:
        self._device.enqueue(operation)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        return self._device.capture(run)

    def close(self) -> None:
        """Torch frees the memory along with the tensors."""

    def _batches(self, rows: int, room: int) -> Iterator[tuple[slice, int]]:
        """Rows of logits, as many at a time as have room in the scratch and a counter."""
        most = min(room, len(self._arrivals))
        for first in range(0, rows, most):
            yield slice(first, first + most), min(most, rows - first)

    def _norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor, add: bool
    ) -> None:
        self._launch(
            rowwise.norm,
            (len(out),),
            *(*strided(x), x.shape[1], weight, bias, float(epsilon), *strided(out)),
            ADD=add,
            **_whole_row(x.shape[1]),
        )


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _whole_row(width: int) -> dict[str, int]:
    block = power_of_two(width)
    return {"BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


def _sliced(size: int) -> tuple[int, dict[str, int]]:
    """How many slices a row of logits has, and the options of a kernel over them."""
    block = min(max(power_of_two(size), 256), _SLICE)
    slices = -(-size // block)
    options = {"BLOCK": block, "SLICES": power_of_two(slices), "num_warps": min(block // 64, 8)}
    options["maxnreg"] = 64  # So that an SM holds four programs, and those with no work pass soon.
    return slices, options
