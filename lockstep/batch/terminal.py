"""What `batch` and `verify` show: a progress bar, and words in which users' text stays text."""

import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from tqdm import tqdm

from lockstep._service.startup import StartupError
from lockstep.check.report import printable


def progress_bar(total: int, done: int = 0) -> Any:
    """Drawn only on a terminal."""
    return tqdm(total=total, initial=done, unit="line", disable=None, smoothing=0.05)


def say(text: str, to: TextIO | None = None) -> None:
    """Above the bar, and on stderr unless told."""
    to = to or sys.stderr
    encoding = to.encoding or "utf-8"
    tqdm.write(printable(text).encode(encoding, "backslashreplace").decode(encoding), to)
    to.flush()


@contextmanager
def plain_errors() -> Iterator[None]:
    """Whatever stops a run becomes one printable sentence."""
    try:
        yield
    except StartupError as error:
        raise StartupError(printable(str(error))) from None
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
        raise StartupError(printable(cause)) from None
    except sqlite3.OperationalError as error:
        raise StartupError(f"Cannot write a temporary file ({error}): set TMPDIR.") from None
