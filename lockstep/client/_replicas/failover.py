"""When a piece of work may be tried again, and where."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from lockstep._service.limits import over_limit
from lockstep.client._replicas.pool import Pool, R
from lockstep.client._replicas.replica import CLOSED
from lockstep.client._replicas.routing import Prefix
from lockstep.errors import (
    DrainingError,
    LockstepError,
    MismatchError,
    OverloadedError,
    UnavailableError,
)

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PAUSE_SECONDS = 0.1


class Failover(Generic[R]):
    """Takes one piece of work from replica to replica, never to another fingerprint.

    New work fails at once when no replica can take it. Work that was accepted waits for one.
    """

    def __init__(
        self,
        pool: Pool[R],
        fingerprint: str = "",
        request_id: str = "",
        prefix: Prefix | None = None,
    ) -> None:
        self.was_accepted = False
        self.fingerprint = fingerprint
        """A sequence that goes on under new weights sets this to theirs."""
        self._pool = pool
        self._request_id = request_id
        self._prefix = prefix
        self._losses = 0
        self._patient_until = 0.0
        self._refusals: dict[R, OverloadedError | MismatchError] = {}

    async def run(self, attempt: Callable[[R], Awaitable[T]]) -> T:
        """Attempt the work until it succeeds, or may not be tried again."""
        while True:
            replica = await self._next_replica()
            try:
                return await attempt(replica)
            except LockstepError as error:
                await self.survive(replica, error)

    def accepted(self, replica: R) -> None:
        if self.was_accepted:
            self._pool.resumes += 1
            logger.info("request %.80r resumed at %s", self._request_id, replica.address)
        self.was_accepted = True
        self._patient_until = 0.0
        self._refusals.clear()

    async def survive(self, replica: R, error: LockstepError) -> None:
        """Raises unless the work may be tried again."""
        settings = self._pool.settings
        if self._pool.closed:
            raise UnavailableError(CLOSED) from None
        waiting = not self.was_accepted or self._patient_until > 0
        if isinstance(error, OverloadedError) and waiting:
            self._refusals[replica] = error
            return
        if isinstance(error, MismatchError):  # No loss: a weight update does this to any request.
            await replica.refresh()
            self._refusals[replica] = self._pool.mismatch()
            return
        lost = isinstance(error, UnavailableError)
        if not lost and type(error) is not LockstepError:
            raise error
        planned = isinstance(error, DrainingError) or replica.draining
        if not replica.hung:
            await asyncio.wait([replica.check()])
        # gRPC reports some broken connections as internal errors, as a live service does its own.
        if not lost and replica.reachable:
            raise error
        refused_as_behind = replica.reachable and not replica.usable
        self._losses += not (planned or refused_as_behind)
        if self._losses > settings.max_resumes:
            found = f"The request lost its {replica.service} {self._losses} times"
            raise UnavailableError(over_limit(found, "max_resumes", settings.max_resumes))
        if self.was_accepted:
            self._patient_until = time.monotonic() + settings.resume_seconds

    async def _next_replica(self) -> R:
        pool, looked = self._pool, False
        while not (replica := pool.choose(self.fingerprint, self._prefix, self._refusals)):
            full = [it for it in self._refusals.values() if isinstance(it, OverloadedError)]
            if not looked and not full:
                looked = True
                await pool.look_for(self.fingerprint)
            elif self._may_wait():
                await asyncio.sleep(_PAUSE_SECONDS)
                self._refusals.clear()
            else:
                raise next(iter(full or self._refusals.values()), None) or pool.trouble()
        return replica

    def _may_wait(self) -> bool:
        patient = not self._pool.closed and time.monotonic() < self._patient_until
        return patient and self._pool.may_return(self.fingerprint)
