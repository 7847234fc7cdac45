"""Holds new sequences back during a pause or an update, and decides what running ones do."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from lockstep.errors import DrainingError, InvalidRequestError, OverloadedError
from lockstep.v1 import weights_pb2 as pb
from lockstep_generator.server.worker import Worker

_DRAINING = "The service is shutting down."


class Hold:
    """It belongs to the worker's event loop."""

    def __init__(self, worker: Worker, max_waiting: int) -> None:
        self._worker, self._max_waiting = worker, max_waiting
        self.pause_version = 0
        self.waiting = 0  # How many calls it holds.
        self._resumed: asyncio.Future[None] | None = None  # Pending exactly while paused.
        self._is_updating = self._is_frozen = self._is_draining = False
        self._changed = asyncio.Event()

    @property
    def paused(self) -> bool:
        return self._resumed is not None

    @property
    def is_open(self) -> bool:
        return not (self.paused or self._is_updating)

    async def wait_until_open(self) -> None:
        if self.is_open:
            return
        if self.waiting >= self._max_waiting:
            raise OverloadedError(f"The queue is full: --max-waiting is {self._max_waiting}.")
        self.waiting += 1
        try:
            while not self.is_open:
                if self._is_draining:
                    raise DrainingError(_DRAINING)
                await self._changed.wait()
        finally:
            self.waiting -= 1

    @contextmanager
    def updating(self) -> Iterator[None]:
        self._is_updating = True
        try:
            yield
        finally:
            self._is_updating = False
            self._wake()

    async def pause(self, mode: pb.PauseMode.ValueType, version: int) -> None:
        """Returns when no sequence is being computed, or when the pause has ended."""
        if mode not in pb.PauseMode.values():
            raise InvalidRequestError(f"The pause mode {mode} is not known.", "mode")
        if not self._takes(version):
            return
        resumed = self._resumed = self._resumed or asyncio.get_running_loop().create_future()
        if mode == pb.PAUSE_MODE_ABORT:
            self._worker.abort_all()
        elif mode == pb.PAUSE_MODE_KEEP and not self._is_draining:
            self._is_frozen = True
            self._worker.pause()
        idle = self._worker.call_when_idle(lambda: None)
        try:
            await asyncio.wait([idle, resumed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            idle.cancel()

    def resume(self, version: int) -> None:
        if self._takes(version) and self._resumed:
            self._resumed.set_result(None)
            self._resumed, self._is_frozen = None, False
            self._worker.resume()
            self._wake()

    def drain(self) -> None:
        """No `Resume` can arrive any more, so send whatever waits for one to another replica."""
        self._is_draining = True
        if self._is_frozen:
            self._worker.fail_all(DrainingError(_DRAINING))
        self._wake()

    def _takes(self, version: int) -> bool:
        """False for a call that a later one has overtaken."""
        self.pause_version = max(self.pause_version, version)
        return version in (0, self.pause_version)

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()
