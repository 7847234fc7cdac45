"""Shares a first-come, first-served resource between requests."""

import asyncio
from weakref import WeakValueDictionary


class Quotas:
    """A semaphore for each request, to hold while it queues for the resource and uses it.

    A request then has only a few places in the queue, however many calls it makes, so the queue
    serves requests round-robin.
    """

    def __init__(self, places: int) -> None:
        self._places = places
        self._semaphores = WeakValueDictionary[object, asyncio.Semaphore]()

    def of(self, request: object) -> asyncio.Semaphore:
        return self._semaphores.setdefault(request, asyncio.Semaphore(self._places))
