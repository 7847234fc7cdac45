"""Keeps the device's picture of the running sequences up to date."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from lockstep_generator.data.limits import Limits
from lockstep_generator.data.noise import noise_key
from lockstep_generator.data.slots import PAGE_SIZE, SlotLayout
from lockstep_generator.execution.device_slots import DeviceSlots
from lockstep_generator.execution.transfer import pinned
from lockstep_generator.scheduling.sequence import Chunk, Sequence

_GREEDY_BELOW = 1e-5


class _Edits:
    """Writes to a [slots, width] table, gathered so that they travel together."""

    def __init__(self, table: Tensor) -> None:
        self._flat, self._width, self._device = table.view(-1), table.shape[1], table.device
        self._values: dict[int, int] = {}

    def stage(self, slot: int, start: int, values: Collection[int]) -> None:
        self._values.update(enumerate(values, slot * self._width + start))

    def flush(self) -> None:
        if self._values:
            edits = torch.tensor([list(self._values), list(self._values.values())])
            places, values = pinned(edits, self._device).to(self._device, non_blocking=True)
            self._flat[places] = values.int()
            self._values.clear()


class Seating:
    def __init__(self, device: torch.device, count: int, limits: Limits, rows: int = 0) -> None:
        """`rows` is the most that a pass samples, if that is more than one a slot."""

        self.slots = DeviceSlots(SlotLayout(count, limits, rows), device).tables
        self.slots.repetition_penalty.fill_(1)
        self._vocab_size = limits.vocab_size
        self._tokens, self._pages = _Edits(self.slots.tokens), _Edits(self.slots.pages)
        self._origins = _Edits(self.slots.mask_origin[:, None])

    def stage_chunk(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        if chunk.just_admitted:
            self._write_slot(sequence)
        else:
            self.stage(sequence, len(sequence.ids) - 1, sequence.ids[-1:])

    def stage(self, sequence: Sequence, start: int, ids: Collection[int]) -> None:
        """Note these tokens from `start` on, and the sequence's pages from there on."""
        self._tokens.stage(sequence.slot, start, ids)
        first = start // PAGE_SIZE
        self._pages.stage(sequence.slot, first, [page.index for page in sequence.pages[first:]])

    def bind(self, rows: Iterable[tuple[int, int, list[bytes]]]) -> None:
        """Send the next pass's masks: for each bound slot, a position and the masks from it on."""
        masks: list[bytes] = []
        for slot, position, own in rows:
            self._origins.stage(slot, 0, [len(masks) - position])
            masks += own
        if masks:
            words = torch.frombuffer(bytearray().join(masks), dtype=torch.int32)
            words = pinned(words.view(len(masks), -1), self.slots.masks.device)
            self.slots.masks[: len(masks)].copy_(words, non_blocking=True)
            self._origins.flush()

    def flush(self) -> None:
        """Send what was staged."""
        self._tokens.flush()
        self._pages.flush()

    def _write_slot(self, sequence: Sequence) -> None:
        slots, slot, request = self.slots, sequence.slot, sequence.request
        self.flush()  # Else what a failed step left staged for this slot would land afterwards.
        sampling, bias = request.sampling, request.sampling.logit_bias
        greedy = sampling.temperature < _GREEDY_BELOW
        for table, value in (
            (slots.prompt_length, sequence.prompt_length),
            (slots.noise_key, noise_key(sampling.seed, request.sample_index)),
            (slots.temperature, 0.0 if greedy else sampling.temperature),
            (slots.top_k, sampling.top_k if sampling.top_k < self._vocab_size else 0),
            (slots.top_p, sampling.top_p),
            (slots.min_p, sampling.min_p),
            (slots.repetition_penalty, sampling.repetition_penalty),
            (slots.frequency_penalty, sampling.frequency_penalty),
            (slots.presence_penalty, sampling.presence_penalty),
            (slots.bias_count, len(bias)),
            (slots.min_length, sequence.prompt_length + request.min_tokens),
            (slots.stop_count, len(sequence.stop_ids)),
            (slots.keep_processed, int(request.processed_logprobs)),
            (slots.constrained, int(sequence.grammar is not None)),
        ):
            table[slot].fill_(value)
        for table, values in (
            (slots.tokens, sequence.ids),
            (slots.pages, [page.index for page in sequence.pages]),
            (slots.bias_ids, list(bias)),
            (slots.bias_values, list(bias.values())),
            (slots.stop_ids, list(sequence.stop_ids)),
        ):
            if values:
                row = pinned(torch.tensor(values, dtype=table.dtype), table.device)
                table[slot, : len(values)].copy_(row, non_blocking=True)
