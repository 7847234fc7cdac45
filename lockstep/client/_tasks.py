"""Runs work side by side."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

S = TypeVar("S")
T = TypeVar("T")


async def off_loop_if(heavy: bool, work: Callable[..., T], *args: object) -> T:
    """Heavy work would hold up every stream; light work costs less than handing it to a thread."""
    return await asyncio.to_thread(work, *args) if heavy else work(*args)


async def together(coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results in order. The first to fail cancels the rest, and its error is raised bare."""
    if len(coroutines) == 1:
        return [await coroutines[0]]
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def map_limited(
    items: Sequence[S], work: Callable[[S], Awaitable[T]], at_once: int
) -> list[T]:
    """As `together`, but begun in order, and with only `at_once` under way."""
    results: dict[int, T] = {}
    remaining = enumerate(items)

    async def take_items() -> None:
        for at, item in remaining:
            results[at] = await work(item)

    await together([take_items() for _ in items[:at_once]])
    return [results[at] for at in range(len(items))]
