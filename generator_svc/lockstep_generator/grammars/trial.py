"""Compiles a constraint first in a child process, where it can do no harm.

A few kilobytes of regex can take llguidance gigabytes, and a long chain of references overflows its
stack. Only what compiles in the child, with little memory, time and stack, is compiled in the
generator. `trial_child.py` is the child's side.
"""

import json
import logging
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from typing import NamedTuple

from lockstep.errors import OverloadedError
from lockstep_generator.data.request import Constraint

logger = logging.getLogger(__name__)

# The child limits its own CPU time. This is for one that is stopped or starved.
_WALL_SECONDS = 20.0
_POLL_SECONDS = 0.05
_COMMAND = (sys.executable, "-P", "-m", f"{__package__}.trial_child")
# How the child ends when it runs out of memory or stack.
_CRASHES = (-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS)


class Verdict(NamedTuple):
    """A definition in llguidance's own form, or the arguments of `refusal`."""

    definition: str = ""
    problem: str = ""
    param: str = "constraint"
    path: str = ""


def try_constraint(
    constraint: Constraint, vocab_size: int, names: Mapping[int, str], abandoned: threading.Event
) -> Verdict:
    """OverloadedError where the machine is at fault, which says nothing about the constraint."""
    job = json.dumps([constraint.kind, constraint.text, vocab_size, list(names.items())]).encode()
    statuses = []
    for _ in range(2):  # A signal from outside does not come twice; a crash of its own does.
        try:
            status, output = _run_child(job, abandoned)
        except OSError as error:  # TimeoutError is one.
            logger.warning("the process that tries a constraint failed: %s", error)
            break
        if status == 0:
            return Verdict(**json.loads(output))
        statuses.append(status)
        if status == -signal.SIGPROF or (status in _CRASHES and statuses == [status, status]):
            return Verdict(
                problem="it takes too much time or memory to compile, or is nested too deeply"
            )
        if status not in _CRASHES:
            logger.warning("the process that tries a constraint ended with status %d", status)
    raise OverloadedError("The generator could not compile the constraint just now; try again.")


def _run_child(job: bytes, abandoned: threading.Event) -> tuple[int, bytes]:
    deadline, pipe = time.monotonic() + _WALL_SECONDS, subprocess.PIPE
    with (
        subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as child,
        ThreadPoolExecutor(1, "grammar-trial") as thread,
    ):
        # In a thread, since `communicate` does not go on writing once it has timed out.
        talk = thread.submit(child.communicate, job)
        try:
            while not wait([talk], _POLL_SECONDS).done:
                if abandoned.is_set():
                    raise CancelledError
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it gave no answer in {_WALL_SECONDS:g} seconds")
        finally:
            child.kill()
    return child.returncode, talk.result()[0]
