"""Keeps the parts of `lockstep serve` running."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from lockstep._service.children import Children
from lockstep._service.startup import StartupError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_CHECK_SECONDS, _CHECK_SECONDS_WHILE_LOADING = 1.0, 0.25
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 30.0
# A part that ran for this long was not failing over and over.
_STEADY_SECONDS = 60.0


def restart_delay(previous: float, ran_for: float) -> float:
    if ran_for >= _STEADY_SECONDS:
        return _FIRST_DELAY
    return min(max(2 * previous, _FIRST_DELAY), _LONGEST_DELAY)


class Part:
    """One child, across its restarts."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        is_well: Callable[[], bool],
    ) -> None:
        self.name = name
        self._command, self._environment, self._is_well = command, environment, is_well
        self._delay = self._started = 0.0
        self._restart_at: float | None = None

    @property
    def was_well(self) -> bool:
        """Since it last started."""
        return self._vitals.was_well

    def start(self, children: Children) -> None:
        children.start(self.name, self._command, self._environment)
        self._started, self._restart_at = time.monotonic(), None
        self._vitals = _Vitals(self._is_well)

    def tend(self, children: Children, patience: float) -> None:
        """Restart it if it has ended, and end it if it has been unwell for `patience` seconds."""
        now = time.monotonic()
        if self._restart_at is not None:
            if now >= self._restart_at:
                self.start(children)
        elif ended := children.ended(self.name):
            self.stop_checking()
            self._delay = restart_delay(self._delay, now - self._started)
            self._restart_at = now + self._delay
            logger.warning("the %s; restarting it in %g s", ended, self._delay)
        elif self._vitals.unwell_for > patience:
            logger.warning("the %s has not been serving for %g s; killing it", self.name, patience)
            self._vitals.stop()
            children.kill(self.name)

    def stop_checking(self) -> None:
        self._vitals.stop()


class _Vitals:
    """Checks one run of a part in a thread, since a hung part is slow to fail a check."""

    def __init__(self, is_well: Callable[[], bool]) -> None:
        self.was_well = False
        self._unwell_for = 0.0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(is_well,), daemon=True)
        self._thread.start()

    @property
    def unwell_for(self) -> float:
        """Loading does not count: it may take any time."""
        return 0.0 if self._stopped.is_set() else self._unwell_for

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, is_well: Callable[[], bool]) -> None:
        first_failure = None
        while not self._stopped.wait(
            _CHECK_SECONDS if self.was_well else _CHECK_SECONDS_WHILE_LOADING
        ):
            if is_well():
                self.was_well, self._unwell_for, first_failure = True, 0.0, None
            elif self.was_well:
                # From one failure to another, so that a pause of our own kills nothing.
                first_failure = first_failure or time.monotonic()
                self._unwell_for = time.monotonic() - first_failure


def start_all(children: Children, parts: Sequence[Part], is_ready: Callable[[], bool]) -> None:
    """A part that ends before all are ready is wrongly set up, and a restart would not help."""
    for part in parts:
        part.start(children)
    while not (all(part.was_well for part in parts) and is_ready()):
        time.sleep(_POLL_SECONDS)
        for part in parts:
            if ended := children.ended(part.name):
                raise StartupError(f"The {ended}, so the other services were stopped.")


def keep_running(children: Children, parts: Sequence[Part], patience: float) -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        for part in parts:
            part.tend(children, patience)
