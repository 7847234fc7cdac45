"""Decides where a piece of work runs, so that a large one holds up no small one."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

# Sizes count bytes or ids. Below the first, the work costs less than handing it over.
_SMALL = 1024
_HUGE = 2**18

T = TypeVar("T")


class Workers:
    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(2, "text")
        # One at a time: encoding can take over a hundred bytes of memory for each character.
        self._huge = ThreadPoolExecutor(1, "huge-text")

    async def run(self, size: int, work: Callable[..., T], *args: object) -> T:
        if size < _SMALL:
            return work(*args)
        pool = self._ordinary if size < _HUGE else self._huge
        return await asyncio.get_running_loop().run_in_executor(pool, work, *args)
