"""Takes a service out of use while one of its threads is stuck."""

import asyncio
import logging
from collections.abc import Callable

from lockstep._service.gate import Gate
from lockstep._service.limits import over_limit
from lockstep.errors import UnavailableError

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.5


async def watch_for_stalls(
    name: str,
    gate: Gate,
    max_step_seconds: int,
    is_stuck: Callable[[float], bool],
    fail_calls: Callable[[UnavailableError | None], None],
) -> None:
    """After each check, `fail_calls` gets the error for the calls under way, or None if well."""
    was_stuck = False
    while True:
        await asyncio.sleep(_WATCH_SECONDS)
        stuck = is_stuck(max_step_seconds)
        words = over_limit(f"The {name} is stuck in a step", "max_step_seconds", max_step_seconds)
        fail_calls(refusal := UnavailableError(words) if stuck else None)
        if stuck != was_stuck:
            logger.warning("the %s is %s", name, "stuck" if stuck else "moving again")
            await gate.refuse_with(refusal)
        was_stuck = stuck
