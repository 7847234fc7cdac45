"""When a service collects its garbage. Left alone, Python counts objects and ignores their size."""

import ctypes
import gc
import sys
import threading
import time

_BYTES_BETWEEN_SWEEPS = 2**22
_RELEASE_SECONDS = 5
_IDLE_SHARE = 0.25  # Of one core.
_LARGE_BLOCK_BYTES = 2**21
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


def calm_collector() -> None:
    """For a service that has loaded: what it has made lives for good, and need not be walked."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(5000)  # Enough for the objects of a busy step's tokens to come and go.
    threading.Thread(target=_release_regularly, name="memory", daemon=True).start()


def unmap_large_blocks() -> None:
    """For a service that handles large texts in threads: free each such block at once.

    Once glibc has seen a few, it keeps up to 64 MB for each thread, out of `malloc_trim`'s reach.
    """
    _call_glibc("mallopt", _M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
    _call_glibc("mallopt", _M_TRIM_THRESHOLD, 2 * _LARGE_BLOCK_BYTES)


def release_memory() -> None:
    """Hand what was just dropped back to the system. It changes no setting."""
    gc.collect()
    _call_glibc("malloc_trim", 0)
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()  # It does nothing unless CUDA is in use.


def _release_regularly() -> None:
    while True:
        before = time.process_time()
        time.sleep(_RELEASE_SECONDS)
        # A busy process collects by itself, and would feel the pause.
        if time.process_time() - before < _IDLE_SHARE * _RELEASE_SECONDS:
            gc.collect()
        _call_glibc("malloc_trim", 0)  # Else it keeps whatever lies below a live block.


def _call_glibc(name: str, *args: int) -> None:
    """Does nothing with another C library."""
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*args)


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
