"""The output file: locked, checked against the input and the model, and only ever appended to."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NoReturn, cast

from lockstep._service.startup import StartupError
from lockstep.batch.records import (
    NotARecordError,
    Record,
    is_cut_line,
    read_record,
    stored_lines,
)
from lockstep.batch.requests import Request, Requests, quoted
from lockstep.batch.routes import field
from lockstep.batch.server import Served

_REMEMBERED_UNKNOWN_MODELS = 1000


class Results:
    """Reads what earlier runs wrote. Nothing in the file changes until `resume`."""

    def __init__(self, file: BinaryIO, path: str, requests: Requests) -> None:
        self.count = self.errors = 0
        self._file, self._path, self._requests = file, path, requests
        self._bases: set[tuple[str, str]] = set()
        self._answered_by: set[tuple[str, str]] = set()
        self._unknown_models: set[str] = set()
        self._end = 0
        self._lacks_newline = False
        for number, data in stored_lines(file):
            request = requests.at(self.count)
            try:
                self._take(read_record(data), number, request)
            except NotARecordError as error:
                if request and is_cut_line(data, request):
                    break
                self._refuse(f"Line {number} of {path} {error}.")
            self._end, self._lacks_newline = file.tell(), not data.endswith(b"\n")

    def resume(self, served: Served) -> None:
        """Check that the same model made the results so far, and drop a half-written last line."""
        for name, fingerprint in sorted(self._bases) + sorted(self._answered_by):
            if name not in served.fingerprints:
                self._refuse(
                    f"{self._path} holds results of another model, {quoted(name)}; "
                    f"this run has {', '.join(map(repr, served.fingerprints))}."
                )
            if fingerprint != served.fingerprints[name]:
                self._refuse(
                    f"{self._path} holds results of {quoted(name)} with the fingerprint "
                    f"{quoted(fingerprint)}, but it now has {served.fingerprints[name]!r}."
                )
        for name in sorted(self._unknown_models & served.fingerprints.keys()):
            self._refuse(f"{self._path} was begun without the model {name!r}, which this run has.")
        if self._file.seek(0, os.SEEK_END) > self._end:
            self._file.truncate(self._end)
        if self._lacks_newline:
            self._file.write(b"\n")

    def append(self, line: bytes, is_error: bool) -> None:
        self._file.write(line)
        self._file.flush()
        self.count += 1
        self.errors += is_error

    def _take(self, record: Record, number: int, request: Request | None) -> None:
        source = self._requests.path
        if record.input_digest != self._requests.digest:
            self._refuse(
                f"{self._path} holds the results of another input, or {source} has been edited."
            )
        if request is None:
            self._refuse(f"{self._path} has more lines than {source} has requests.")
        if record.request_digest != request.digest:
            self._refuse(
                f"Line {number} of {self._path} is not the result of line {request.line} of "
                f"{source}: results have been removed, added or moved."
            )
        self._bases.add((record.model, record.fingerprint))
        if not record.is_error:
            model, fingerprint = (field(record.reply, it) for it in ("model", "system_fingerprint"))
            self._answered_by.add((str(model), str(fingerprint)))
        elif record.status == 404 and len(self._unknown_models) < _REMEMBERED_UNKNOWN_MODELS:
            self._unknown_models.add(str(request.body.get("model")))
        self.count += 1
        self.errors += record.is_error

    def _refuse(self, cause: str) -> NoReturn:
        raise StartupError(f"{cause} It is left as it is: choose another -o, or delete it.")


@contextmanager
def writing_results(path: str, requests: Requests) -> Iterator[Results]:
    with _locked(path, requests.path, "a+b", fcntl.LOCK_EX) as file:
        yield Results(file, path, requests)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def reading_results(path: str, requests: Requests) -> Iterator[BinaryIO]:
    with _locked(path, requests.path, "rb", fcntl.LOCK_SH) as file:
        yield file


@contextmanager
def _locked(path: str, input_path: str, mode: str, lock: int) -> Iterator[BinaryIO]:
    """The kernel releases the lock however the process ends, so a kill leaves none behind."""
    if (target := Path(path)).exists():
        if not target.is_file():
            raise StartupError(f"-o must be a regular file, and {path} is not.")
        if target.samefile(input_path):
            raise StartupError(f"-i and -o are the same file, {path}.")
    with target.open(mode) as file:
        try:
            fcntl.flock(file, lock | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(
                f"Another run of lockstep batch or verify is using {path}. Wait for it, or stop it."
            ) from None
        yield cast(BinaryIO, file)
