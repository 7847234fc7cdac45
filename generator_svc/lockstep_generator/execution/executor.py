"""The two ways to end a pass: the target's, which samples and scores, and the draft's."""

from typing import Any

import numpy as np
import torch

from lockstep._service.hub import first_line
from lockstep_generator.data.plan import Outputs, Plan
from lockstep_generator.data.scores import Scores
from lockstep_generator.data.slots import Array
from lockstep_generator.execution.device_slots import DeviceSlots
from lockstep_generator.execution.failures import DeviceLostError
from lockstep_generator.execution.runner import ModelRunner, Piece
from lockstep_generator.execution.transfer import download
from lockstep_generator.kernels import interface
from lockstep_generator.models.decoder import Decoder
from lockstep_generator.models.shard import WHOLE, Shard


class TargetExecutor(ModelRunner):
    role = "target"

    def __init__(
        self, decoder: Decoder, slots: DeviceSlots, ranks: Shard = WHOLE, **sizes: Any
    ) -> None:
        super().__init__(decoder, slots, ranks, **sizes)
        # Results of either type lie side by side as 32-bit words, so that they come back together.
        self._columns = self._new_words(5, self.max_rows)
        self._tops = self._new_words(2, self.max_rows, max(1, slots.layout.limits.max_logprobs))
        self._alternatives, self._wants_experts = 0, False  # Of the pass under way.

    def launch(self, plan: Plan) -> None:
        super().launch(plan)
        self._alternatives, self._wants_experts = int(plan.alternatives.max(initial=0)), plan.routed

    def collect(self) -> Outputs:
        columns, tops = download(
            self._columns, self._tops[:, : self._outputs, : self._alternatives]
        )
        ids, next_ids, logprobs, ranks, _ = columns[:, : self._outputs]
        experts = None
        if self._wants_experts:
            shape = self._outputs, *self.slots.layout.limits.routing_shape
            experts = download(self._routed[: self._outputs])[0].astype(np.uint16).reshape(shape)
        return Outputs(Scores.of(ids, logprobs, ranks, tops[0], tops[1], experts), next_ids)

    def check_device(self) -> None:
        """After some faults, such as a bad address, CUDA fails every later call of the process."""
        self._ranks.check()
        try:
            download(self._columns)
        except torch.AcceleratorError as error:
            raise DeviceLostError(f"The GPU has failed ({first_line(error)}).") from error

    def _finish(self, piece: Piece) -> None:
        kernels, slots, real = self.kernels, self.slots.tables, torch.float32
        ids, next_ids, logprobs, ranks, margins = self._columns[:, piece.outputs]
        top_ids, top_logprobs = self._tops[:, piece.outputs]
        kernels.next_ids(slots, piece.rows, next_ids)
        # A scored row keeps the prompt's token, and a sampled row's is overwritten.
        kernels.next_ids(slots, piece.rows, ids)
        kernels.sample(piece.logits, slots, piece.sampled, ids, margins.view(real))
        kernels.scale_prompt_logits(piece.logits, slots, piece.rows)
        out = interface.Scores(logprobs.view(real), ranks, top_ids, top_logprobs.view(real))
        kernels.score(piece.logits, ids, piece.alternatives, out)


class DraftExecutor(ModelRunner):
    """It writes each sample into its slot, so the next pass needs nothing from the host."""

    role = "draft"

    def __init__(
        self, decoder: Decoder, slots: DeviceSlots, ranks: Shard = WHOLE, **sizes: Any
    ) -> None:
        super().__init__(decoder, slots, ranks, **sizes)
        self._ids, margins = self._new_words(2, self.max_rows)
        self._margins = margins.view(torch.float32)

    def collect(self) -> tuple[Array, Array]:
        """Each sample, and its margin over the runner-up."""
        ids, margins = download(self._ids, self._margins)
        return ids[: self._outputs], margins[: self._outputs]

    def _finish(self, piece: Piece) -> None:
        slots, ids, margins = self.slots.tables, self._ids, self._margins
        self.kernels.sample(
            piece.logits, slots, piece.rows, ids[piece.outputs], margins[piece.outputs]
        )
        self.kernels.append(ids[piece.outputs], slots, piece.rows)
