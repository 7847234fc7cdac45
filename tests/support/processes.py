"""Finds the children of a running `lockstep serve`."""

from contextlib import suppress

import psutil


def service_processes(stack, service):
    """Those of that service that are alive now, by port."""
    found = {}
    for child in psutil.Process(stack.process.pid).children():
        with suppress(psutil.Error, KeyError):  # It has just ended, or has not yet begun.
            if f"lockstep_{service}" in child.cmdline():
                found[int(child.environ()["LOCKSTEP_PORT"])] = child
    return found
