"""When a service collects garbage. Python's own trigger counts objects and ignores their size."""

import ctypes
import gc
import sys
import threading
import time

_BYTES_BETWEEN_SWEEPS = 2**22
_RELEASE_SECONDS = 5
_IDLE_SHARE = 0.25  # Of one core.
_LARGE_BLOCK_BYTES, _SPARE_BYTES_A_THREAD = 2**21, 2**18
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


def calm_collector() -> None:
    """Call it once a service has loaded: later collections skip the objects that exist by then."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(5000)  # More than the short-lived objects of one busy step.
    threading.Thread(target=_release_regularly, name="memory", daemon=True).start()


def unmap_large_blocks() -> None:
    """For a service that handles large texts in threads: free each such block at once.

    Once glibc has seen a few, it keeps up to 64 MB for each thread, out of `malloc_trim`'s reach.
    """
    _call_glibc("mallopt", _M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
    _call_glibc("mallopt", _M_TRIM_THRESHOLD, _SPARE_BYTES_A_THREAD)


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
        # Only when idle: a busy process triggers collections itself, and would be delayed.
        if time.process_time() - before < _IDLE_SHARE * _RELEASE_SECONDS:
            _forget_attribute_names()
            gc.collect()
        _call_glibc("malloc_trim", 0)  # Else glibc keeps free pages below a block in use.


def _forget_attribute_names() -> None:
    """C extensions look attributes up by fresh strings, of which the interpreter keeps thousands.

    Each holds on to its arena, a megabyte that a heavy request once filled.
    """
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()


def _call_glibc(name: str, *args: int) -> None:
    """Does nothing with another C library."""
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*args)


class Sweeper:
    """Runs the collector after every few megabytes of requests.

    A refused request stays in a reference cycle with its error's traceback. That is too few
    objects to trigger a collection, however large the request is.
    """

    def __init__(self) -> None:
        self._bytes = 0

    def received(self, data: bytes) -> None:
        self._bytes += len(data)
        if self._bytes >= _BYTES_BETWEEN_SWEEPS:
            self._bytes = 0
            gc.collect()
