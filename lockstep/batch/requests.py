"""The input file: requests in OpenAI's batch format, one to a line."""

import hashlib
import json
import re
import reprlib
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from lockstep._service.limits import is_deeper, over_limit
from lockstep._service.startup import StartupError
from lockstep.batch.routes import ROUTES, Json

# Far below Python's recursion limit, so that what has been parsed can always be written again.
_DEEPEST = 256
_OPENS_AN_ARRAY = re.compile(r"\[\s*(\{|$)")
_COLUMNS = "position, line, digest, custom_id, url, body, problem"


@dataclass(frozen=True)
class Request:
    position: int
    """From 0. Blank lines do not count."""
    line: int
    """As an editor counts."""
    digest: str
    """A SHA-256 of what the line says, however it is spaced and escaped."""
    custom_id: str | None
    url: str
    body: Json
    problem: str | None
    """Why the line cannot be sent. Its `url` and `body` are then empty."""


class Requests:
    """A copy of the file in a temporary database on disk.

    So memory does not grow with the file, it may be a pipe, and editing it changes no running job.
    """

    def __init__(self, database: sqlite3.Connection, path: str, longest: int) -> None:
        self.path, self._database, self._count = path, database, 0
        database.execute(
            "CREATE TABLE requests "
            "(position INTEGER PRIMARY KEY, line, digest, custom_id, url, body, problem, model)"
        )
        database.execute("CREATE UNIQUE INDEX by_custom_id ON requests (custom_id)")
        whole = hashlib.sha256()
        # A byte that is not UTF-8 spoils only its own line.
        with Path(path).open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, text, too_long in _lines(file, longest):
                if not self._count:
                    self._check_first(text)
                request = _read(self._count, number, text, longest if too_long else None)
                self._add(request)
                whole.update(request.digest.encode())
        self.digest = whole.hexdigest()
        self._check_some_are_requests()

    def __len__(self) -> int:
        return self._count

    def starting_at(self, position: int) -> Iterator[Request]:
        while request := self.at(position):
            yield request
            position += 1

    def at(self, position: int) -> Request | None:
        return self._first("position = ?", position)

    def named(self, custom_id: str) -> Request | None:
        return self._first("custom_id = ?", json.dumps(custom_id))

    def unnamed_after(self, position: int) -> Request | None:
        """The next line that is too broken to have a `custom_id`."""
        return self._first("custom_id IS NULL AND position > ?", position)

    def check_some_ask_for(self, served: Collection[str]) -> None:
        """A file that was written for another server would give nothing but errors."""
        rows = self._database.execute("SELECT model FROM requests WHERE problem IS NULL")
        model = None
        for (stored,) in rows:
            if not isinstance(model := json.loads(stored), str) or not model or model in served:
                return
        if model:
            raise StartupError(
                f"No request in {self.path} names a model that is served here "
                f"({', '.join(map(repr, served))}). The last asks for {model[:200]!r}: "
                "change it, leave it out, or give that name with --served-model-name."
            )

    def _first(self, condition: str, value: object) -> Request | None:
        query = f"SELECT {_COLUMNS} FROM requests WHERE {condition} ORDER BY position LIMIT 1"
        if not (row := self._database.execute(query, (value,)).fetchone()):
            return None
        position, line, digest, custom_id, url, body, problem = row
        custom_id = custom_id and json.loads(custom_id)
        return Request(position, line, digest, custom_id, url, json.loads(body), problem)

    def _add(self, it: Request) -> None:
        # As JSON, since SQLite's text cannot hold a lone surrogate.
        custom_id = it.custom_id and json.dumps(it.custom_id)
        body, model = json.dumps(it.body), json.dumps(it.body.get("model"))
        row = (it.position, it.line, it.digest, custom_id, it.url, body, it.problem, model)
        try:
            self._database.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
        except sqlite3.IntegrityError:
            earlier = self._first("custom_id = ?", custom_id)
            assert earlier is not None
            raise StartupError(
                f"Lines {earlier.line} and {it.line} of {self.path} both have the custom_id "
                f"{quoted(it.custom_id)}. Each request needs its own."
            ) from None
        self._count += 1

    def _check_first(self, text: str) -> None:
        if "\0" in text:
            raise StartupError(
                f"{self.path} is not UTF-8 text: it has zero bytes, as UTF-16 and compressed "
                "files do. Save it as UTF-8."
            )
        if _OPENS_AN_ARRAY.match(text):
            raise StartupError(
                f"{self.path} is a JSON array, but a batch has one object on each line. "
                "jq -c '.[]' converts it."
            )

    def _check_some_are_requests(self) -> None:
        if not (first := self.at(0)):
            raise StartupError(f"{self.path} has no requests.")
        if not self._first("custom_id IS NOT ?", None):
            raise StartupError(
                f"No line of {self.path} is a request: each must be one whole JSON object with a "
                f"custom_id, a url and a body. Line {first.line}: {first.problem}"
            )


@contextmanager
def reading_requests(path: str, longest_line: int) -> Iterator[Requests]:
    with closing(sqlite3.connect("")) as database:
        yield Requests(database, path, longest_line)


def quoted(value: object) -> str:
    """A user's value in a message: short, and with no character that a terminal would obey."""
    short = reprlib.Repr()
    short.maxstring = short.maxother = 100
    return short.repr(value)


def _lines(file: TextIO, longest: int) -> Iterator[tuple[int, str, bool]]:
    """Each line that is not blank: its number, its text, and whether that is only its start."""
    pieces = iter(partial(file.readline, longest + 1), "")
    for number, piece in enumerate(pieces, 1):
        too_long = len(piece) > longest and not piece.endswith("\n")
        if too_long:
            next((rest for rest in pieces if rest.endswith("\n")), None)
        # Files that were joined with `cat` have a BOM on a later line.
        if (text := piece.lstrip("\ufeff").strip()) or too_long:
            yield number, text, too_long


def _read(position: int, number: int, text: str, over: int | None) -> Request:
    custom_id = None
    try:
        if over:
            raise ValueError(over_limit("The line is too long", "max_body_bytes", over))
        fields = _parsed(text)
        text = _canonical(fields)
        custom_id = _custom_id(fields)
        url, body, problem = *_url_and_body(fields), None
    except ValueError as error:
        url, body, problem = "", {}, str(error)
    digest = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
    return Request(position, number, digest, custom_id, url, body, problem)


def _parsed(text: str) -> Json:
    too_deep = ValueError(f"The line's JSON has more than {_DEEPEST} levels.")
    try:
        text.encode()
        fields = json.loads(text)
    except UnicodeEncodeError as error:
        raise ValueError(f"The line is not valid UTF-8, at column {error.start + 1}.") from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise ValueError(f"The line is not valid JSON: {cause} at column {error.colno}.") from None
    except ValueError:
        raise ValueError("The line has a number with too many digits.") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(fields, dict):
        raise ValueError(f"The line must be a JSON object, not {quoted(fields)}.")
    if text.count("[") + text.count("{") > _DEEPEST and is_deeper(fields, _DEEPEST):
        raise too_deep
    return fields


def _canonical(fields: Json) -> str:
    """Deeper keys keep their order, which a schema or a chat template may depend on."""

    def in_order(value: Any) -> Any:
        return dict(sorted(value.items())) if isinstance(value, dict) else value

    ordered = {name: in_order(value) for name, value in in_order(fields).items()}
    return json.dumps(ordered, separators=(",", ":"))


def _custom_id(fields: Json) -> str:
    if not isinstance(custom_id := fields.get("custom_id"), str) or not custom_id:
        raise _wrong("custom_id", "a string that is not empty", custom_id)
    return custom_id


def _url_and_body(fields: Json) -> tuple[str, Json]:
    method, url, body = fields.get("method"), fields.get("url"), fields.get("body")
    if method not in (None, "POST", "post"):
        raise _wrong("method", "POST", method)
    if not isinstance(url, str) or url.rstrip("/") not in ROUTES:
        raise _wrong("url", f"one of {', '.join(ROUTES)}", url)
    if not isinstance(body, dict):
        raise _wrong("body", "an object", body)
    if body.get("stream") is True:
        raise ValueError("stream must be false or left out: a batch stores whole replies.")
    return url.rstrip("/"), body


def _wrong(name: str, wanted: str, found: object) -> ValueError:
    if found is None:
        return ValueError(f"{name} is required, and must be {wanted}.")
    return ValueError(f"{name} must be {wanted}, not {quoted(found)}.")
