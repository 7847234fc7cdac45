"""Sends Python values from one rank to the others, over a group on the host."""

import pickle
from typing import Any

import numpy as np
import torch

from lockstep_generator.ranks.groups import finish

_FIRST_BYTES = 4096  # Most plans fit, so they take one broadcast.
_LENGTH_BYTES = 8


class Messages:
    def __init__(self, group: Any) -> None:
        self._group, self._first = group, np.zeros(_FIRST_BYTES, np.uint8)
        self._first_tensor = torch.from_numpy(self._first)

    def send(self, value: object, root: int = 0) -> None:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        whole = bytearray(len(data).to_bytes(_LENGTH_BYTES, "little")) + data
        self._first.data[: min(len(whole), _FIRST_BYTES)] = whole[:_FIRST_BYTES]
        self._broadcast(whole, root)

    def receive(self, root: int = 0) -> Any:
        return pickle.loads(memoryview(self._broadcast(None, root))[_LENGTH_BYTES:])

    def _broadcast(self, whole: bytearray | None, root: int) -> bytearray:
        finish(self._group.broadcast(self._first_tensor, root))
        if whole is None:
            whole = bytearray(_LENGTH_BYTES + int.from_bytes(self._first[:_LENGTH_BYTES], "little"))
            whole[:_FIRST_BYTES] = self._first.data[: len(whole)]
        if len(whole) > _FIRST_BYTES:
            rest = torch.frombuffer(whole, dtype=torch.uint8, offset=_FIRST_BYTES)
            finish(self._group.broadcast(rest, root))
        return whole
