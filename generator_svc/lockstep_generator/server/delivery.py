"""Hands each sequence's updates to its reader: at once, or under load several as one."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable

from lockstep_generator.scheduling.sequence import Sequence, Update

# Over all streams. A message costs both ends far more than a token does, and here it takes the GIL
# from the engine.
MESSAGES_A_SECOND = 2000


class Inbox:
    def __init__(self) -> None:
        self._parts: list[Update] = []
        self._ready = asyncio.Event()
        self._begun = self._ended = False

    def put(self, update: Update) -> bool:
        """Whether the update can wait, which a sequence's first token and its end cannot."""
        if not self._ended:
            self._parts.append(update)
            self._ended = bool(update.finish_reason or update.error)
        can_wait = self._begun and not self._ended
        self._begun |= bool(update.tokens)
        return can_wait

    def wake(self) -> None:
        if self._parts:
            self._ready.set()

    async def __aiter__(self) -> AsyncIterator[Update]:
        """Updates up to the last. Those that have piled up under one fingerprint come as one."""
        while await self._ready.wait():
            self._ready.clear()
            parts, self._parts = self._parts, []
            last = parts[-1]
            for update in _merged(parts):
                if update.scores or update.tokens or update.finish_reason:
                    yield update
            if last.error:
                raise last.error
            if last.finish_reason:
                return


def _merged(parts: list[Update]) -> list[Update]:
    merged: list[Update] = []
    for part in parts:
        if part.fingerprint or not merged:
            merged.append(Update(part.sequence, fingerprint=part.fingerprint))
        merged[-1].scores += part.scores
        merged[-1].tokens += part.tokens
        merged[-1].finish_reason = part.finish_reason
    return merged


class Delivery:
    """It belongs to one event loop."""

    def __init__(self, messages_a_second: float = MESSAGES_A_SECOND) -> None:
        self.inboxes: dict[Sequence, Inbox] = {}
        self._messages_a_second = messages_a_second
        self._held: set[Inbox] = set()
        self._quiet_until = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def deliver(self, updates: Iterable[Update]) -> None:
        for update in updates:
            news = update.scores or update.tokens or update.finish_reason or update.error
            if news and (inbox := self.inboxes.get(update.sequence)):
                if inbox.put(update):
                    self._held.add(inbox)
                else:
                    inbox.wake()
        if self._held and self._timer is None:
            if (wait := self._quiet_until - time.monotonic()) > 0:
                self._timer = asyncio.get_running_loop().call_later(wait, self._release)
            else:
                self._release()

    def _release(self) -> None:
        self._quiet_until = time.monotonic() + len(self._held) / self._messages_a_second
        for inbox in self._held:
            inbox.wake()
        self._held.clear()
        self._timer = None
