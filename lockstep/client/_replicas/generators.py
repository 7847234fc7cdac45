"""The generators, of which only those with the current weights and adapters take requests.

There is no leader. Each update stores a versioned `Target` on every generator that it reaches, and
each generator reports its own in `GetInfo`. A client keeps the newest that it has seen, and brings
any generator that differs from it up to date. A pause spreads in the same way.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from lockstep.client._replicas.catch_up import catch_up, is_behind
from lockstep.client._replicas.pool import Pool
from lockstep.client._replicas.replica import Generator
from lockstep.errors import LockstepError, UnavailableError
from lockstep.settings import Settings
from lockstep.v1 import weights_pb2 as pb

logger = logging.getLogger(__name__)

# A folder may come back. Reading it is slow, so retries get at most a tenth of the time.
_RETRY_SECONDS, _RETRY_FACTOR = 5.0, 10
_CATCHING_UP = "it is loading the current weights and adapters"


@dataclass(frozen=True)
class _Failure:
    """Of a catch-up. It stands until the generator restarts or there is another update."""

    instance_id: str
    version: int
    reason: str
    retry_at: float


class GeneratorPool(Pool[Generator]):
    def __init__(self, addresses: str | Sequence[str], settings: Settings) -> None:
        super().__init__(Generator, addresses, settings)
        self.target = pb.Target()
        self.pause_version = 0
        self._paused = False
        self._catching_up: dict[Generator, asyncio.Task[None]] = {}
        self._failures = WeakKeyDictionary[Generator, _Failure]()
        self._updates_seen = False  # Whether any generator has had --allow-updates.
        self._all_asked = False

    def learn(self, state: pb.WeightsState) -> None:
        """Keep a generator's target and pause, where they are the newest so far."""
        self._updates_seen |= state.allows_updates
        if state.target.version > self.target.version:
            self.target = state.target
        elif state.pause_version <= self.pause_version:
            return
        if state.pause_version > self.pause_version:
            self.pause_version, self._paused = state.pause_version, state.paused
        for generator in self.replicas.values():
            if generator.has_answered:
                generator.kept_out = self._why_kept_out(generator)

    def is_paused(self, generator: Generator) -> bool:
        """Whether it is, or is about to be."""
        state = generator.info.weights
        return self._paused if self._missed_pause(state) else state.paused

    async def reachable(self) -> list[Generator]:
        """Those that answer now, kept out or not. A process with two addresses counts once."""
        await self.start()
        await asyncio.gather(*(each.refresh() for each in self.replicas.values() if not each.hung))
        found = {it.info.weights.instance_id: it for it in self.replicas.values() if it.reachable}
        return [found[instance_id] for instance_id in sorted(found)]

    async def settle(self) -> None:
        """Wait until each generator that answers is up to date, or has failed to catch up."""
        await self.reachable()
        if tasks := self._first_attempts():
            await asyncio.wait(tasks)

    async def look_for(self, fingerprint: str) -> None:
        """With none in service, it also waits up to `resume_seconds` for one that catches up."""
        await super().look_for(fingerprint)
        with suppress(TimeoutError):
            async with asyncio.timeout(self.settings.resume_seconds):
                while not self._able("") and (tasks := self._first_attempts()):
                    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)

    def may_return(self, fingerprint: str) -> bool:
        # A generator that restarts gets the current weights, so replaced ones never come back.
        if not self.target.version or not self._able(""):
            return True
        known = (each for each in self.replicas.values() if each.has_answered)
        return any(not each.kept_out and each.has(fingerprint) for each in known)

    async def close(self) -> None:
        for task in self._catching_up.values():
            task.cancel()
        await super().close()

    def _new_replica(self, address: str, name: str) -> Generator:
        generator = super()._new_replica(address, name)
        generator.on_answer = self._review
        return generator

    def _able(self, fingerprint: str) -> list[Generator]:
        # A new client cannot tell that the first generator to answer is behind the others.
        if self._updates_seen and not self._all_asked:
            replicas = self.replicas.values()
            if self._unresolved or not all(each.was_checked for each in replicas):
                return []
            self._all_asked = True
        return super()._able(fingerprint)

    def _review(self, generator: Generator) -> None:
        self.learn(generator.info.weights)
        generator.kept_out = self._why_kept_out(generator)
        if self._needs_catch_up(generator) and generator not in self._catching_up:
            failure = self._failure(generator)
            if not self.closed and (failure is None or time.monotonic() >= failure.retry_at):
                self._catching_up[generator] = asyncio.create_task(self._catch_up(generator))

    def _why_kept_out(self, generator: Generator) -> str:
        state = generator.info.weights
        if not is_behind(state, self.target):
            return "it has missed a pause or a resume" if self._missed_pause(state) else ""
        if not state.allows_updates:
            return "it lacks the current weights or adapters, and runs without --allow-updates"
        failure = self._failure(generator)
        return failure.reason if failure else _CATCHING_UP

    def _missed_pause(self, state: pb.WeightsState) -> bool:
        return state.pause_version < self.pause_version and state.paused != self._paused

    def _needs_catch_up(self, generator: Generator) -> bool:
        state = generator.info.weights
        lags = generator.kept_out != "" or state.target.version < self.target.version
        return lags and state.allows_updates

    def _failure(self, generator: Generator) -> _Failure | None:
        failure = self._failures.get(generator)
        now = generator.info.weights.instance_id, self.target.version
        return failure if failure and (failure.instance_id, failure.version) == now else None

    def _first_attempts(self) -> list[asyncio.Task[None]]:
        return [task for each, task in self._catching_up.items() if not self._failure(each)]

    async def _catch_up(self, generator: Generator) -> None:
        try:
            while await self._attempt(generator):
                await generator.refresh()
                if not self._needs_catch_up(generator):
                    self._failures.pop(generator, None)
                    return
        finally:
            del self._catching_up[generator]

    async def _attempt(self, generator: Generator) -> bool:
        state, target, began = generator.info.weights, self.target, time.monotonic()
        try:
            if self._missed_pause(state):
                await self._repeat_pause(generator)
            if state.target.version < target.version or is_behind(state, target):
                await catch_up(generator, target)
        except UnavailableError:  # Its next answer starts another attempt.
            return False
        except LockstepError as error:
            reason = (
                f"it cannot load the current weights and adapters. {error.message.rstrip('.')}. "
                "Sending the update again brings it back"
            )
            if generator.kept_out != reason:
                logger.warning("the generator at %s is kept out: %s", generator.address, reason)
            wait = max(_RETRY_SECONDS, _RETRY_FACTOR * (time.monotonic() - began))
            self._failures[generator] = _Failure(
                state.instance_id, target.version, reason, time.monotonic() + wait
            )
            generator.kept_out = self._why_kept_out(generator)
            return target is not self.target
        return True

    async def _repeat_pause(self, generator: Generator) -> None:
        # The original call may still be on its way. With a lower version, this never overrides it.
        version = self.pause_version - 1
        if self._paused:
            await generator.ask(generator.weights.Pause, pb.PauseRequest(version=version))
        else:
            await generator.ask(generator.weights.Resume, pb.ResumeRequest(version=version))
