"""The device's copy of the slot tables."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lockstep_generator.data.limits import Limits
from lockstep_generator.data.request import Request
from lockstep_generator.data.slots import SlotLayout, Slots, write_request
from lockstep_generator.execution.transfer import pinned


class DeviceSlots:
    def __init__(self, layout: SlotLayout, device: torch.device) -> None:
        self.layout = layout
        self._words = torch.zeros(layout.words, dtype=torch.int32, device=device)
        self.tables: Slots[Tensor] = layout.views(self._words, torch)

    @classmethod
    def holding(cls, requests: Sequence[Request], limits: Limits, device: torch.device) -> Self:
        """A slot for each request, with its ids and no pages, to call kernels with no engine."""
        layout = SlotLayout(len(requests), limits)
        words = np.zeros(layout.words, np.int32)
        host = layout.views(words, np)
        for slot, request in enumerate(requests):
            ids = (*request.prompt_ids, *request.resumed_ids)
            host.tokens[slot, : len(ids)], host.known[slot] = ids, len(ids)
            write_request(host, slot, request, limits)
        slots = cls(layout, device)
        slots._words.copy_(torch.from_numpy(words))
        return slots

    def edit(self, indexes: Tensor, values: Tensor) -> None:
        """One scatter. An index that comes twice must have the same value both times."""
        self._words.index_put_((indexes,), values)

    def set_masks(self, masks: Sequence[bytes]) -> None:
        words = torch.frombuffer(bytearray().join(masks), dtype=torch.int32).view(len(masks), -1)
        self.tables.masks[: len(masks)].copy_(pinned(words, self._words.device), non_blocking=True)
