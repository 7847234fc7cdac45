"""When a service collects its garbage. Left alone, Python counts objects and ignores their size."""

import gc

_BYTES_BETWEEN_SWEEPS = 2**22


def calm_collector() -> None:
    """For a service that has loaded: what it has made lives for good, and need not be walked."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(5000)  # Enough for the objects of a busy step's tokens to come and go.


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
