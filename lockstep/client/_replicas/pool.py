"""All the replicas of one service, kept up to date in the background."""

import asyncio
import logging
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from lockstep._service.access import trusted_roots
from lockstep.client._replicas import discovery
from lockstep.client._replicas.replica import CLOSED, Replica
from lockstep.client._replicas.routing import Prefix, Router
from lockstep.errors import LockstepError, MismatchError, UnavailableError
from lockstep.settings import Settings

logger = logging.getLogger(__name__)

R = TypeVar("R", bound=Replica[Any])

_CHECK_SECONDS = 0.5
_RESOLVE_SECONDS = 2.0


class Pool(Generic[R]):
    def __init__(self, kind: type[R], addresses: str | Sequence[str], settings: Settings) -> None:
        self.service = kind.service
        self.settings = settings
        self.replicas: dict[str, R] = {}
        self.resumes = 0
        self.closed = False
        self._kind = kind
        self._names = discovery.address_list(addresses)
        self._roots = trusted_roots(settings.tls_ca) if settings.tls_ca else None
        self._unlisted: set[R] = set()  # Gone from DNS, but with calls to finish.
        self._router = Router()
        self._tasks: list[asyncio.Task[None]] = []
        self._unresolved = set(self._names)  # Not yet asked for at all.
        self._resolved = asyncio.Event()

    def choose(
        self, fingerprint: str = "", prefix: Prefix | None = None, besides: Container[R] = ()
    ) -> R | None:
        """By what is known now. An empty fingerprint stands for any."""
        able = [each for each in self._able(fingerprint) if each not in besides]
        if len(self.replicas) == 1 or not able:
            return able[0] if able else None
        return self._router.choose([each for each in able if not each.slow] or able, prefix)

    async def look_for(self, fingerprint: str) -> None:
        """Check the replicas now, until one can serve or all have answered."""
        await self.start()
        for _ in range(2):  # The first round may join checks from before a replica came up.
            checks = {each.check() for each in self.replicas.values() if not each.hung}
            while checks and not self._able(fingerprint):
                _, checks = await asyncio.wait(checks, return_when=asyncio.FIRST_COMPLETED)
            if self._able(fingerprint):
                return

    def may_return(self, fingerprint: str) -> bool:
        """Whether it is worth waiting for a replica with this fingerprint."""
        return True

    def trouble(self) -> LockstepError:
        """Why `choose` found none."""
        if self.closed:
            return UnavailableError(CLOSED)
        if self._able(""):
            return self.mismatch()
        # One that is kept out has a reason that says what to do.
        replicas = sorted(self.replicas.values(), key=lambda each: not each.reachable)
        troubles = [each.trouble or each.unavailable() for each in replicas]
        if not troubles:
            return UnavailableError(f"The {self.service} at {self._names[0]} has no address.")
        # Any other kind, such as a refused key, says more. Each caller raises its own copy.
        first = min(troubles, key=lambda each: isinstance(each, UnavailableError))
        return type(first)(first.message)

    def mismatch(self) -> MismatchError:
        message = f"The {self.service}'s fingerprint has changed since the request began."
        return MismatchError(message)

    async def start(self) -> None:
        """Returns once each name has been looked up."""
        if not self._tasks and not self.closed:
            self._tasks = [asyncio.create_task(self._follow(name)) for name in self._names]
            self._tasks.append(asyncio.create_task(self._watch()))
        await self._resolved.wait()

    async def close(self) -> None:
        self.closed = True
        self._resolved.set()
        for task in self._tasks:
            task.cancel()
        for replica in [*self.replicas.values(), *self._unlisted]:
            await replica.close()

    def close_soon(self) -> None:
        """Any thread may call it. It does not wait."""
        if self._tasks and not self.closed:
            with suppress(RuntimeError):  # The loop has been closed.
                self._tasks[0].get_loop().call_soon_threadsafe(self._start_closing)

    def _start_closing(self) -> None:
        self._closing = asyncio.create_task(self.close())

    def _new_replica(self, address: str, name: str) -> R:
        return self._kind(address, name, self.settings, self._roots)

    def _able(self, fingerprint: str) -> list[R]:
        usable = (each for each in self.replicas.values() if each.usable)
        return [each for each in usable if not fingerprint or each.has(fingerprint)]

    async def _follow(self, name: str) -> None:
        while True:
            try:
                addresses = await discovery.resolve(name)
            except Exception:  # Such as a lack of threads. Callers must not wait forever.
                logger.exception("%.200r cannot be looked up", name)
                addresses = []
            # While a name does not resolve, its last replicas stay: DNS may be what has failed.
            if addresses:
                for replica in list(self.replicas.values()):
                    if replica.name == name and replica.address not in addresses:
                        self._unlisted.add(self.replicas.pop(replica.address))
                for address in addresses:
                    if address not in self.replicas:
                        self.replicas[address] = self._new_replica(address, name)
            self._unresolved.discard(name)
            if not self._unresolved:
                self._resolved.set()
            if addresses == [name]:
                return
            await asyncio.sleep(_RESOLVE_SECONDS)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            for replica in [each for each in self._unlisted if not each.calls]:
                self._unlisted.remove(replica)
                await replica.close()
            for replica in [*self.replicas.values(), *self._unlisted]:
                replica.check()
