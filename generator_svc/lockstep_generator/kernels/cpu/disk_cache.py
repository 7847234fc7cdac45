"""Keeps compiled kernels on disk, safe from damage and from other processes.

Numba runs whatever bytes it finds in its cache, and two processes that add to one of its indexes
can overwrite each other's entries. So Numba only ever sees a private folder. Between starts, that
folder is kept as one file for each kernel: a SHA-256, then a zip archive. It is replaced
atomically, so processes need no lock.
"""

import functools
import hashlib
import io
import logging
import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    # Unlike pathlib's, this does not raise for a user with no home.
    return Path(os.path.expanduser(root), "lockstep", f"kernels-{_sources_digest()}")  # noqa: PTH111


@contextmanager
def unpacked(entry: Path) -> Iterator[Path]:
    """A private folder with the entry's files, if it is intact. Changes are saved on leaving."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix="tmp-") as scratch:
        folder, update = Path(scratch, "files"), Path(scratch, "entry")
        _unpack(entry, folder)
        before = _files(folder)
        yield folder
        if (after := _files(folder)) != before:
            update.write_bytes(_pack(after))
            update.replace(entry)


def _unpack(entry: Path, folder: Path) -> None:
    try:
        stored = entry.read_bytes()
    except OSError:
        return
    checksum, archive = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if hashlib.sha256(archive).digest() == checksum:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    else:
        logger.warning("%s is damaged; compiling that kernel again", entry)


def _pack(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return hashlib.sha256(buffer.getvalue()).digest() + buffer.getvalue()


def _files(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@functools.cache
def _sources_digest() -> str:
    """Of all kernel sources, since Numba misses a change to a file that a kernel calls into."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
