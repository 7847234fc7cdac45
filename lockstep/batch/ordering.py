"""Runs many lines at once, and hands their outcomes on in the order of the input."""

import asyncio
import pickle
import sqlite3
from collections.abc import Awaitable, Callable, Iterable
from contextlib import closing
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_NEXT = "SELECT data FROM outcomes WHERE n = ?"


async def run_in_order(
    items: Iterable[Item],
    work: Callable[[Item], Awaitable[Outcome]],
    take: Callable[[Outcome], None],
    concurrency: int,
) -> None:
    """`take(await work(item))` for each item. The first exception cancels the rest.

    Outcomes wait for their turn in a temporary database on disk. So any number may overtake a slow
    one: the engine stays busy, and memory stays flat.
    """
    numbered, turn = enumerate(items), 0

    async def worker(waiting: sqlite3.Connection) -> None:
        nonlocal turn
        for index, item in numbered:
            outcome = pickle.dumps(await work(item))
            waiting.execute("INSERT INTO outcomes VALUES (?, ?)", (index, outcome))
            while row := waiting.execute(_NEXT, (turn,)).fetchone():
                waiting.execute("DELETE FROM outcomes WHERE n = ?", (turn,))
                turn += 1
                take(pickle.loads(row[0]))
                await asyncio.sleep(0)  # Streams are still read while a long backlog is written.
            await asyncio.sleep(0)  # `work` may never have waited.

    with closing(sqlite3.connect("")) as waiting:
        waiting.execute("CREATE TABLE outcomes (n INTEGER PRIMARY KEY, data)")
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(worker(waiting))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
