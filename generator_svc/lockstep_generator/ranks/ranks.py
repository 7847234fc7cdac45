"""One of a generator's ranks. Rank 0 alone schedules, and orders the others to do as it does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from torch import Tensor

from lockstep._service.hub import first_line
from lockstep._service.startup import StartupError
from lockstep_generator.execution.failures import DeviceLostError
from lockstep_generator.kernels.interface import Kernels
from lockstep_generator.models.shard import Shard
from lockstep_generator.ranks.collectives import Collectives
from lockstep_generator.ranks.groups import device_group, host_group
from lockstep_generator.ranks.heartbeat import Heartbeat
from lockstep_generator.ranks.messages import Messages
from lockstep_generator.ranks.rendezvous import Meeting

_T = TypeVar("_T")


class Ranks(Shard):
    """Until `lead` and `follow`, all ranks run the same code of their own accord.

    Once one has failed, the others cannot know how far it got. So any failure ends them all.
    """

    def __init__(self, meeting: Meeting, kernels: Kernels, max_step_seconds: float) -> None:
        super().__init__(*meeting.place)
        self.on_loss: Callable[[DeviceLostError], None] = lambda _: None  # From any thread.
        self._seconds, self._is_leading = max_step_seconds, False
        self._kill_others = meeting.kill_others
        self._loss: DeviceLostError | None = None
        self._messages = Messages(host_group(meeting, "orders"))
        group = device_group(meeting, kernels.device)
        # Gloo notices a rank that has gone, but NCCL would wait for it for ever.
        self._abort = group.abort if kernels.device.type == "cuda" else lambda: None
        self._is_serving = False
        self._collectives = Collectives(group, kernels, self.rank, self.size)
        self._heartbeat = Heartbeat(
            host_group(meeting, "heartbeat"), lambda how: self.give_up(f"Another rank has {how}.")
        )

    def gather(self, x: Tensor, shares: Sequence[slice]) -> None:
        self._collectives.gather(x, shares)

    def merge(self, x: Tensor) -> None:
        self._collectives.merge(x)

    def from_each(self, value: _T) -> list[_T]:
        try:
            return [self.from_rank(rank, value) for rank in range(self.size)]
        except RuntimeError as error:
            raise StartupError("Another rank has ended: see its log.") from error

    def from_rank(self, rank: int, value: _T) -> _T:
        if rank == self.rank:
            self._messages.send(value, rank)
            return value
        received: _T = self._messages.receive(rank)
        return received

    def lead(self) -> None:
        self._begin_serving()
        self._is_leading = True

    def follow(self, orders: Mapping[str, Callable[..., object]]) -> None:
        """Until rank 0 closes."""
        self._begin_serving()
        with self._failing_together():
            while order := self._messages.receive():
                orders[order[0]](*order[1])

    @contextmanager
    def order(self, name: str, *arguments: Any) -> Iterator[None]:
        if not self._is_leading:
            yield
            return
        with self._failing_together():
            self._messages.send((name, arguments))
            yield

    def check(self) -> None:
        if self._loss:
            raise self._loss

    def give_up(self, words: str) -> None:
        self._lose(words)

    def close(self) -> None:
        self.on_loss = lambda _: None
        if self._loss or not self._is_serving:
            return  # The others are to take this one's end for a loss.
        self._heartbeat.end()
        if self._is_leading:
            self._is_leading = False
            with suppress(RuntimeError):
                self._messages.send(None)

    def _begin_serving(self) -> None:
        self.from_each(None)
        self._heartbeat.expect_within(self._seconds)
        self._is_serving = True

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except Exception as cause:
            raise self._lose(f"Rank {self.rank} cannot go on ({first_line(cause)}).") from cause

    def _lose(self, words: str) -> DeviceLostError:
        self._loss = self._loss or DeviceLostError(words)
        if self._is_leading:  # A rank that fails to load is left to say why.
            self._kill_others()
        self.on_loss(self._loss)
        self._abort()
        return self._loss
