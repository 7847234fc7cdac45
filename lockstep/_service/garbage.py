"""When a service collects its garbage. Left alone, Python counts objects and ignores their size."""

import ctypes
import gc
import sys
import threading
import time

_BYTES_BETWEEN_SWEEPS = 2**22
_RELEASE_SECONDS = 5
_IDLE_SHARE = 0.25  # Of one core.


def calm_collector() -> None:
    """For a service that has loaded: what it has made lives for good, and need not be walked."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(5000)  # Enough for the objects of a busy step's tokens to come and go.
    threading.Thread(target=_release_regularly, name="memory", daemon=True).start()


def release_memory(collect: bool) -> None:
    """Hand freed memory back to the system. glibc would keep whatever lies below a live block."""
    if collect:
        gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _release_regularly() -> None:
    while True:
        before = time.process_time()
        time.sleep(_RELEASE_SECONDS)
        # A busy process collects by itself, and would feel the pause.
        release_memory(collect=time.process_time() - before < _IDLE_SHARE * _RELEASE_SECONDS)


class Sweeper:
    """A refused request lives on in the cycle of its error, its traceback and their frames.

    That is few objects and any number of bytes, so collect by the bytes that come in.
    """

    def __init__(self) -> None:
        self._bytes = 0

    def received(self, data: bytes) -> None:
        self._bytes += len(data)
        if self._bytes >= _BYTES_BETWEEN_SWEEPS:
            self._bytes = 0
            gc.collect()
