"""A progress bar for long calls."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_DELAY_SECONDS = 1  # A call that ends sooner shows nothing.


@contextmanager
def progress(total: int, unit: str, wanted: bool) -> Iterator[Callable[[], object]]:
    """Gives a function to call as each unit ends. The bar is drawn only on a terminal."""
    if not (wanted and total > 1 and sys.stderr and sys.stderr.isatty()):
        yield lambda: None  # Even a disabled tqdm starts a thread.
        return
    # Sequences end in bursts, so the rate is the mean of the whole call, and each may redraw.
    with tqdm(total=total, unit=unit, delay=_DELAY_SECONDS, smoothing=0, miniters=1) as bar:
        yield bar.update
