"""Runs the real `lockstep serve` for a test."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

LOCKSTEP = (sys.executable, "-m", "lockstep.cli")


@dataclass
class Stack:
    url: str
    tokenizer: str
    generator: str
    process: subprocess.Popen


def free_port():
    """Left in TIME_WAIT, so that for a minute the system offers it to no other worker."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return listener.getsockname()[1]


def clean_environment(**variables):
    """This process's environment, with no LOCKSTEP_* variable but those given."""
    inherited = {name: it for name, it in os.environ.items() if not name.startswith("LOCKSTEP_")}
    return inherited | variables


@contextmanager
def starting(*args, env=None, stderr=None):
    """The process of `lockstep serve ARGS` on a free port, not yet ready. Its stdout is a pipe."""
    process = subprocess.Popen(
        [*LOCKSTEP, "serve", "--port", str(free_port()), *map(str, args)],
        env=clean_environment(**(env or {})),
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    )
    with process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(20)
            finally:
                process.kill()


@contextmanager
def serve(*args, env=None, stderr=None):
    """Yields a Stack once it is ready. Its log goes to this process's stderr unless told."""
    with starting(*args, env=env, stderr=stderr) as process:
        ports = re.search(r"tokenizer on (\S+), generator on (\S+)", process.stdout.readline())
        ready = re.search(r"ready at (\S+)", process.stdout.readline())
        if not (ports and ready):
            raise RuntimeError(f"lockstep serve exited with status {process.wait()}; see its log")
        yield Stack(ready[1], ports[1], ports[2], process)
