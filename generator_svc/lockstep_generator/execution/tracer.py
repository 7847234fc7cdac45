"""Scores one sequence outside the engine's batch, and keeps each layer's output for a trainer.

The kernels are invariant, so the bits are those that the engine computes. The sequence has a KV
cache of its own, since the prefix cache would skip the very rows whose activations are wanted.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep_generator.data.limits import Limits
from lockstep_generator.data.request import Request
from lockstep_generator.data.slots import Array, pages_for
from lockstep_generator.execution.device_slots import DeviceSlots
from lockstep_generator.execution.transfer import download
from lockstep_generator.kernels.interface import Rows, Scores
from lockstep_generator.models.decoder import Decoder

_CHUNK_BYTES = 64 * 2**20  # Of layer outputs, on the device and again on the host.


class Chunk(NamedTuple):
    logprobs: Array  # float32 [rows]: of the token after each row
    layer_outputs: Array | None  # float32 [layers, rows, hidden_size]
    experts: Array | None = None  # int32 [rows, layers with experts, chosen]


class Tracer:
    """It belongs to the engine's thread, which may run steps between its chunks."""

    def __init__(
        self, decoder: Decoder, request: Request, limits: Limits, logprobs_only: bool
    ) -> None:
        config, kernels, length = decoder.config, decoder.kernels, len(request.prompt_ids)
        self._kernels, self._logprobs_only = kernels, logprobs_only
        self._residual_unit, self._routing = config.residual_unit, config.routing_shape
        self._start, self._end = 0, length - 1  # The last token is only scored.
        row_bytes = 4 * len(config.layers) * config.hidden_size
        self._rows = min(self._end, kernels.logit_rows, max(1, _CHUNK_BYTES // row_bytes))

        pages, limits = pages_for(length), replace(limits, max_model_len=length)
        self._ranks = decoder.shard
        with self._ranks.order("begin trace", request, limits, logprobs_only):
            self._model = decoder.allocate(pages=pages, max_rows=self._rows, max_length=length)
            self._slots = DeviceSlots.holding([request], limits, kernels.device).tables
            self._slots.pages[0] = self._range(0, pages)
            self._logits = kernels.new_activations(self._rows, limits.vocab_size, torch.float32)

    @property
    def done(self) -> bool:
        return self._start == self._end

    def next_chunk(self, adapter: int | None) -> Chunk:
        """`adapter` is the place of the sequence's LoRA weights, if it has any."""
        with self._ranks.order("trace", adapter):
            return self._compute(adapter)

    def _compute(self, adapter: int | None) -> Chunk:
        kernels, slots, count = self._kernels, self._slots, min(self._rows, self._end - self._start)
        positions = self._range(self._start, count)
        rows, logits = Rows(torch.zeros_like(positions), positions), self._logits[:count]
        self._start += count
        if adapter is not None:
            slots.adapter[0] = adapter

        routed = positions.new_zeros(count, *self._routing)
        outputs: list[Tensor] = []
        tap = None if self._logprobs_only else lambda residual: outputs.append(residual.clone())
        self._model.forward(slots, rows, adapted=adapter is not None, tap=tap)
        self._model.logits(
            self._range(0, count), logits, adapter is not None, tap, routed.flatten(1)
        )

        ids, ranks, no_alternatives = (torch.zeros_like(positions) for _ in range(3))
        logprobs = logits.new_zeros(count)
        tops = positions.new_zeros(count, 1), logits.new_zeros(count, 1)
        kernels.next_ids(slots, rows, ids)
        kernels.scale_prompt_logits(logits, slots, rows)
        kernels.score(logits, ids, no_alternatives, Scores(logprobs, ranks, *tops))
        if self._logprobs_only:
            return Chunk(download(logprobs)[0], None)
        return Chunk(*download(logprobs, torch.stack(outputs) * self._residual_unit, routed))

    def _range(self, start: int, count: int) -> Tensor:
        return torch.arange(start, start + count, dtype=torch.int32, device=self._kernels.device)
