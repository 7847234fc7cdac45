"""Runs a plan through one model, replaying captured graphs."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from lockstep_generator.data.plan import Plan
from lockstep_generator.data.slots import PADDING
from lockstep_generator.execution.device_slots import DeviceSlots
from lockstep_generator.execution.transfer import upload
from lockstep_generator.kernels.interface import Rows
from lockstep_generator.models.decoder import Decoder
from lockstep_generator.models.shard import WHOLE, Shard

# A plan on the device, where graphs read it. The first two fields have an entry for each row, and
# the others for each output: a row that is sampled or scored. What is left over is PADDING.
_FIELDS = 7
_SLOT, _POSITION, _ROW, _OUTPUT_SLOT, _SAMPLED_SLOT, _OUTPUT_POSITION, _ALTERNATIVES = range(
    _FIELDS
)


@dataclass(frozen=True)
class Piece:
    """Some of a pass's outputs, few enough for their logits to exist at once."""

    outputs: slice
    logits: Tensor
    rows: Rows
    sampled: Rows  # The same rows, with PADDING for the slot of each that is only scored.
    alternatives: Tensor


class ModelRunner(ABC):
    """A pass is `launch`, `sample`, then a subclass's `collect`. On a GPU only the last waits."""

    role: ClassVar[str]

    def __init__(
        self,
        decoder: Decoder,
        slots: DeviceSlots,
        ranks: Shard = WHOLE,
        *,
        pages: int,
        max_rows: int,
        max_length: int,
        window_pages: int | None = None,
        snapshots: int = 0,
    ) -> None:
        self.kernels, self.slots, self.max_rows = decoder.kernels, slots, max_rows
        self._ranks = ranks  # All the generator's, even if each has the whole of this model.
        self.max_length = min(max_length, decoder.config.context_length)
        self._model = decoder.allocate(
            pages=pages,
            max_rows=max_rows,
            max_length=self.max_length,
            window_pages=window_pages,
            places=slots.layout.count + snapshots,
        )
        self.is_recurrent = decoder.config.is_recurrent
        self._routed = self._new_words(max_rows, decoder.routed.width)  # Each output's experts.
        self._plan = self._new_words(_FIELDS, max_rows).fill_(PADDING)
        # A draft's vocabulary may be padded to another size than the target's.
        width = min(slots.layout.limits.vocab_size, decoder.config.vocab_size)
        logit_rows = min(self.kernels.logit_rows, max_rows)
        self._logits = self.kernels.new_activations(logit_rows, width, torch.float32)
        self._graphs: dict[tuple[bool, int | None, int], Callable[[], None]] = {}
        # Of two different models, only the target has adapters.
        self._has_adapters = decoder.adapters.limits.places > 0
        self._outputs, self._adapted = 0, False  # Of the pass under way.

    def warm_up(self) -> None:
        """Compile every kernel and capture every graph, so that no request waits for one."""
        for adapted in (False, True) if self._has_adapters else (False,):
            for size in self.kernels.graph_sizes or (1, 2):
                self._graph(adapted, None, size)
                for first in range(0, self.max_rows, len(self._logits)):
                    self._graph(adapted, first, size)

    def launch(self, plan: Plan) -> None:
        """Send the plan in one upload, and start the forward pass."""
        with self._ranks.order(f"launch {self.role}", plan):
            self._launch(plan)

    def sample(self, masks: Sequence[bytes] = ()) -> None:
        """Start on the outputs. Grammars' masks come only now, so they can be made meanwhile."""
        with self._ranks.order(f"sample {self.role}", masks):
            if masks:
                self.slots.set_masks(masks)
            for first in range(0, self._outputs, len(self._logits)):
                self._graph(self._adapted, first, min(self._outputs - first, len(self._logits)))()

    def _launch(self, plan: Plan) -> None:
        size = self._plan.numel()
        words = np.full(size + plan.edits.size, PADDING, np.int32)
        words[size:] = plan.edits.ravel()
        fields, rows = words[:size].reshape(_FIELDS, -1), len(plan.slots)
        fields[_SLOT, :rows], fields[_POSITION, :rows] = plan.slots, plan.positions
        outputs = np.concatenate((plan.sampled, plan.scored))
        self._outputs, own = len(outputs), fields[:, : len(outputs)]
        own[_ROW], own[_ALTERNATIVES] = outputs, plan.alternatives
        own[_OUTPUT_SLOT], own[_OUTPUT_POSITION] = plan.slots[outputs], plan.positions[outputs]
        own[_SAMPLED_SLOT, : len(plan.sampled)] = own[_OUTPUT_SLOT, : len(plan.sampled)]

        sent = upload(words, self.kernels.device)
        self._plan.view(-1).copy_(sent[:size])
        if edits := plan.edits.shape[1]:
            self.slots.edit(sent[size : size + edits], sent[size + edits :])
        for source, target in plan.state_copies:
            self._model.copy_state(source, target)
        self._adapted = plan.adapted and self._has_adapters
        self._graph(self._adapted, None, rows)()

    @abstractmethod
    def _finish(self, piece: Piece) -> None:
        """Call the kernels that turn logits into this model's results."""

    def _new_words(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self.kernels.device)

    def _graph(self, adapted: bool, first: int | None, count: int) -> Callable[[], None]:
        """For so many outputs from `first` on; with None, for a forward pass of so many rows."""
        run, most = functools.partial(self._forward, adapted), self.max_rows
        if first is not None:
            run = functools.partial(self._piece, adapted, first)
            most = min(len(self._logits), most - first)
        size = next((size for size in self.kernels.graph_sizes or [count] if size >= count), None)
        if size is None:  # With this many rows, launching takes less time than computing.
            return functools.partial(run, count)
        key = adapted, first, min(size, most)
        if key not in self._graphs:
            self._graphs[key] = self.kernels.capture(functools.partial(run, key[-1]))
        return self._graphs[key]

    def _forward(self, adapted: bool, count: int) -> None:
        fields = self._plan[:, :count]
        self._model.forward(self.slots.tables, Rows(fields[_SLOT], fields[_POSITION]), adapted)

    def _piece(self, adapted: bool, first: int, count: int) -> None:
        outputs = slice(first, first + count)
        fields, logits = self._plan[:, outputs], self._logits[:count]
        self._model.logits(fields[_ROW], logits, adapted, routed=self._routed[outputs])
        rows, sampled = (
            Rows(fields[slots], fields[_OUTPUT_POSITION]) for slots in (_OUTPUT_SLOT, _SAMPLED_SLOT)
        )
        self._finish(Piece(outputs, logits, rows, sampled, fields[_ALTERNATIVES]))
