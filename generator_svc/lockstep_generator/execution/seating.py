"""Keeps the device's picture of the running sequences up to date."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from lockstep_generator.execution.transfer import pinned
from lockstep_generator.kernels.interface import Seats
from lockstep_generator.kernels.noise import noise_key
from lockstep_generator.limits import Limits
from lockstep_generator.scheduling.pages import PAGE_SIZE, pages_for
from lockstep_generator.scheduling.sequence import Chunk, Sequence

_GREEDY_BELOW = 1e-5


class _Edits:
    """Writes to a [seats, width] table, gathered so that they travel together."""

    def __init__(self, table: Tensor) -> None:
        self._flat, self._width, self._device = table.view(-1), table.shape[1], table.device
        self._values: dict[int, int] = {}

    def stage(self, seat: int, start: int, values: Collection[int]) -> None:
        self._values.update(enumerate(values, seat * self._width + start))

    def flush(self) -> None:
        if self._values:
            edits = torch.tensor([list(self._values), list(self._values.values())])
            places, values = pinned(edits, self._device).to(self._device, non_blocking=True)
            self._flat[places] = values.int()
            self._values.clear()


class Seating:
    def __init__(self, device: torch.device, count: int, limits: Limits, rows: int = 0) -> None:
        """`rows` is the most that a pass samples, if that is more than one a seat."""

        def table(dtype: torch.dtype, *width: int) -> Tensor:
            return torch.zeros(count, *width, dtype=dtype, device=device)

        whole, real = torch.int32, torch.float32
        self.seats = Seats(
            tokens=table(whole, limits.max_model_len + 1),
            pages=table(whole, pages_for(limits.max_model_len)),
            prompt_length=table(whole),
            noise_key=table(torch.int64),
            temperature=table(real),
            top_k=table(whole),
            top_p=table(real),
            min_p=table(real),
            repetition_penalty=table(real) + 1,
            frequency_penalty=table(real),
            presence_penalty=table(real),
            bias_count=table(whole),
            bias_ids=table(whole, limits.max_logit_bias),
            bias_values=table(real, limits.max_logit_bias),
            min_length=table(whole),
            stop_count=table(whole),
            stop_ids=table(whole, limits.max_logit_bias + len(limits.end_token_ids)),
            keep_processed=table(whole),
            bound=table(whole),
            mask_origin=table(whole),
            masks=torch.zeros(
                max(count, rows), -(-limits.vocab_size // 32), dtype=whole, device=device
            ),
        )
        self._vocab_size = limits.vocab_size
        self._tokens, self._pages = _Edits(self.seats.tokens), _Edits(self.seats.pages)
        self._origins = _Edits(self.seats.mask_origin[:, None])

    def stage_chunk(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        if chunk.just_seated:
            self._write_seat(sequence)
        else:
            self.stage(sequence, len(sequence.ids) - 1, sequence.ids[-1:])

    def stage(self, sequence: Sequence, start: int, ids: Collection[int]) -> None:
        """Note these tokens from `start` on, and the sequence's pages from there on."""
        self._tokens.stage(sequence.seat, start, ids)
        first = start // PAGE_SIZE
        self._pages.stage(sequence.seat, first, [page.index for page in sequence.pages[first:]])

    def bind(self, rows: Iterable[tuple[int, int, list[bytes]]]) -> None:
        """Send the next pass's masks: for each bound seat, a position and the masks from it on."""
        masks: list[bytes] = []
        for seat, position, own in rows:
            self._origins.stage(seat, 0, [len(masks) - position])
            masks += own
        if masks:
            words = torch.frombuffer(bytearray().join(masks), dtype=torch.int32)
            words = pinned(words.view(len(masks), -1), self.seats.masks.device)
            self.seats.masks[: len(masks)].copy_(words, non_blocking=True)
            self._origins.flush()

    def flush(self) -> None:
        """Send what was staged."""
        self._tokens.flush()
        self._pages.flush()

    def _write_seat(self, sequence: Sequence) -> None:
        seats, seat, request = self.seats, sequence.seat, sequence.request
        self.flush()  # Else what a failed step left staged for this seat would land afterwards.
        sampling, bias = request.sampling, request.sampling.logit_bias
        greedy = sampling.temperature < _GREEDY_BELOW
        for table, value in (
            (seats.prompt_length, sequence.prompt_length),
            (seats.noise_key, noise_key(sampling.seed, request.sample_index)),
            (seats.temperature, 0.0 if greedy else sampling.temperature),
            (seats.top_k, sampling.top_k if sampling.top_k < self._vocab_size else 0),
            (seats.top_p, sampling.top_p),
            (seats.min_p, sampling.min_p),
            (seats.repetition_penalty, sampling.repetition_penalty),
            (seats.frequency_penalty, sampling.frequency_penalty),
            (seats.presence_penalty, sampling.presence_penalty),
            (seats.bias_count, len(bias)),
            (seats.min_length, sequence.prompt_length + request.min_tokens),
            (seats.stop_count, len(sequence.stop_ids)),
            (seats.keep_processed, int(request.processed_logprobs)),
            (seats.bound, int(sequence.grammar is not None)),
        ):
            table[seat].fill_(value)
        for table, values in (
            (seats.tokens, sequence.ids),
            (seats.pages, [page.index for page in sequence.pages]),
            (seats.bias_ids, list(bias)),
            (seats.bias_values, list(bias.values())),
            (seats.stop_ids, list(sequence.stop_ids)),
        ):
            if values:
                row = pinned(torch.tensor(values, dtype=table.dtype), table.device)
                table[seat, : len(values)].copy_(row, non_blocking=True)
