"""A model with its KV cache and its buffers. It knows nothing of drafts or targets."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep_generator.execution.seating import Seating
from lockstep_generator.execution.transfer import Upload
from lockstep_generator.kernels.interface import Rows
from lockstep_generator.models.decoder import Decoder

# Logits exist for this many rows at a time, so scoring never takes tokens × vocabulary of memory.
LOGIT_ROWS = 96


@dataclass
class Batch:
    """Rows to compute, on the host."""

    slots: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.slots)

    def add(self, slot: int, positions: range) -> int:
        """Returns what to add to one of these positions to get its row."""
        self.slots += [slot] * len(positions)
        self.positions += positions
        return len(self) - positions.stop


class ModelRunner:
    def __init__(
        self,
        decoder: Decoder,
        seating: Seating,
        *,
        pages: int,
        max_rows: int,
        max_length: int,
        vocab_size: int,
    ) -> None:
        """Logits cover the first `vocab_size` ids, or as many as the model has."""
        kernels, config = decoder.kernels, decoder.config
        self.kernels, self.seating, self.max_rows = kernels, seating, max_rows
        self.max_length = min(max_length, config.context_length)
        self._decoder = decoder
        self._rotary = decoder.new_rotary(self.max_length)
        dtype = kernels.cache_dtype(decoder.dtype)
        self._caches = [
            kernels.new_cache(pages, config.kv_heads, config.head_dim, dtype)
            for _ in range(config.layers)
        ]
        self._work = decoder.new_workspace(max_rows)
        self._picked_work = decoder.new_workspace(LOGIT_ROWS)
        self._rows = Upload(kernels, 2, max_rows)  # slot, position
        self._picks = Upload(kernels, 3, LOGIT_ROWS)  # slot, position, row
        width = min(vocab_size, config.vocab_size)
        self._logits = kernels.new_activations(LOGIT_ROWS, width, torch.float32)
        self._ids = torch.zeros(LOGIT_ROWS, dtype=torch.int32, device=kernels.device)
        self._leads = torch.zeros(LOGIT_ROWS, device=kernels.device)
        self._graphs: dict[tuple[str, int], Callable[[], None]] = {}
        self._batch = Batch()

    def warm_up(self) -> None:
        """Capture a graph of every size, on nothing but padding, so that no request waits."""
        self._rows.write([], [])
        self._pick([])
        for size in self.kernels.graph_sizes:
            self._replay(self._forward, min(size, self.max_rows))
            for run in (self._project, self._extend):
                self._replay(run, min(size, self.max_rows, LOGIT_ROWS))

    def forward(self, batch: Batch) -> None:
        self._batch = batch
        self.seating.flush()
        self._rows.write(batch.slots, batch.positions)
        self._replay(self._forward, len(batch))

    def logits(self, picks: list[int]) -> tuple[Tensor, Rows]:
        """For up to LOGIT_ROWS rows of the last forward pass. The next call overwrites them."""
        self._pick(picks)
        self._replay(self._project, len(picks))
        return self._logits[: len(picks)], self._picked(len(picks))

    def extend(self, picks: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Sample a token after each of these rows and write it into its slot, all on the device.

        Yields the ids and their leads in pieces; each piece overwrites the one before.
        """
        for piece in in_pieces(picks):
            self._pick(piece)
            self._replay(self._extend, len(piece))
            yield self._ids[: len(piece)], self._leads[: len(piece)]

    def _replay(self, run: Callable[[int], None], count: int) -> None:
        key = run.__name__, count
        if key not in self._graphs:
            self._graphs[key] = self._graph_for(run, count)
        self._graphs[key]()

    def _graph_for(self, run: Callable[[int], None], count: int) -> Callable[[], None]:
        """The graph of the next size up, whose spare rows are padding."""
        size = next((size for size in self.kernels.graph_sizes or [count] if size >= count), None)
        if size is None:  # With this many rows, launching takes less time than computing.
            return functools.partial(run, count)
        size = min(size, self.max_rows, size if run == self._forward else LOGIT_ROWS)
        key = run.__name__, size
        if key not in self._graphs:
            self._graphs[key] = self.kernels.capture(functools.partial(run, size))
        return self._graphs[key]

    def _pick(self, picks: list[int]) -> None:
        slots, positions = self._batch.slots, self._batch.positions
        self._picks.write([slots[row] for row in picks], [positions[row] for row in picks], picks)

    def _picked(self, count: int) -> Rows:
        return Rows(*self._picks.tensor[:2, :count])

    def _forward(self, count: int) -> None:
        rows, work = Rows(*self._rows.tensor[:, :count]), self._work.first(count)
        self._decoder.forward(self.seating.slots, rows, self._caches, self._rotary, work)

    def _project(self, count: int) -> None:
        picks, work = self._picks.tensor[2, :count], self._picked_work.first(count)
        self._decoder.logits(self._work, picks, work, self._logits[:count])

    def _extend(self, count: int) -> None:
        slots, rows, ids = self.seating.slots, self._picked(count), self._ids[:count]
        self._project(count)
        self.kernels.sample(self._logits[:count], slots, rows, ids, self._leads[:count])
        self.kernels.append(ids, slots, rows)


def in_pieces(rows: list[int]) -> Iterable[list[int]]:
    return (rows[start : start + LOGIT_ROWS] for start in range(0, len(rows), LOGIT_ROWS))
