"""Notices a rank that has died or stopped, also while no pass is running."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_BEAT_SECONDS = 0.25


class Heartbeat:
    """Each beat is a collective, so one silent rank is noticed by all."""

    def __init__(self, group: Any, on_loss: Callable[[str], None]) -> None:
        self._group, self._on_loss = group, on_loss
        self._options, self._is_ending = dist.AllreduceOptions(), False
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._thread.start()

    def expect_within(self, seconds: float) -> None:
        """From now on. While ranks load, only a death counts."""
        self._options.timeout = timedelta(seconds=max(seconds - 2 * _BEAT_SECONDS, _BEAT_SECONDS))

    def end(self) -> None:
        """On every rank, with the next beat."""
        self._is_ending = True
        self._thread.join(4 * _BEAT_SECONDS)

    def _beat(self) -> None:
        while True:
            ending = torch.tensor([int(self._is_ending)], device="cpu")
            try:
                self._group.allreduce([ending], self._options).wait()
            except RuntimeError as error:
                if not self._is_ending:
                    is_silent = "timed out" in str(error).lower()
                    self._on_loss("stopped answering" if is_silent else "ended")
                return
            if ending.item():
                return
            time.sleep(_BEAT_SECONDS)
