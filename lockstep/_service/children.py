"""Child processes that never outlive their parent."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Self

# Leads the children's process group, and kills the group when its input closes. The kernel closes
# that however the parent ends, so this also covers SIGKILL, and children that are stuck or stopped.
_WATCHDOG = ("/bin/sh", "-c", "trap '' HUP INT TERM; echo; read -r _; kill -s KILL 0")


class Children:
    """Leaving the context asks every child to stop, and kills those that take too long."""

    def __init__(self, grace_seconds: float = 5.0) -> None:
        self._grace_seconds = grace_seconds
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        self._watchdog = subprocess.Popen(
            _WATCHDOG, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
        )
        assert self._watchdog.stdout is not None
        self._watchdog.stdout.readline()  # Its traps are set.
        return self

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._processes[name] = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,
            process_group=self._watchdog.pid,
        )

    def ended(self, name: str) -> str | None:
        """Words for how the child has ended, if it has."""
        if (status := self._processes[name].poll()) is None:
            return None
        if status < 0:
            return f"{name} was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"{name} exited with status {status}"

    def kill(self, name: str) -> None:
        self._processes[name].kill()

    def stop(self, name: str, seconds: float) -> None:
        """Ask one child to stop, and wait that long at most."""
        self._processes[name].terminate()
        with suppress(subprocess.TimeoutExpired):
            self._processes[name].wait(seconds)

    def __exit__(self, *_: object) -> None:
        try:
            self._signal_all(signal.SIGTERM)
            deadline = time.monotonic() + self._grace_seconds
            for process in self._processes.values():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(deadline - time.monotonic())
        finally:
            self._signal_all(signal.SIGKILL)
            self._watchdog.communicate()
            for process in self._processes.values():
                process.wait()

    def _signal_all(self, number: signal.Signals) -> None:
        # The watchdog is not reaped until the end, so the group's id cannot be another's by now.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._watchdog.pid, number)
