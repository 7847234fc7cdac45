"""One line of a results file. Every later release must read it: docs/batch.md is its definition."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from lockstep.batch.requests import Request, Requests, quoted
from lockstep.batch.routes import Json, field, remove_timing
from lockstep.batch.server import Reply, Served

VERSION = 1


class NotARecordError(ValueError):
    """The message says what the line is instead."""


class NewerVersionError(NotARecordError):
    """The line is in a format that came after this release."""


@dataclass(frozen=True)
class Record:
    """A line that has been read. Only its `lockstep` object and `custom_id` have been checked."""

    fields: Json
    custom_id: str | None
    request_digest: str
    input_digest: str
    model: str
    fingerprint: str
    """With `model`, the base model's. An adapter's are in its reply."""

    @property
    def reply(self) -> Any:
        return field(self.fields, "response", "body")

    @property
    def status(self) -> Any:
        return field(self.fields, "response", "status_code")

    @property
    def is_error(self) -> bool:
        return bool(self.status != 200)


def record_fields(request: Request, reply: Reply | None, source: Requests, served: Served) -> Json:
    """The result of a request. There is no reply to a line that could not be sent."""
    response = error = None
    if reply is None:
        error = {"code": "invalid_line", "message": request.problem, "param": None}
    else:
        if reply.status == 200:
            remove_timing(reply.body, request.digest)
        else:
            refusal = reply.body["error"]
            code = refusal.get("code") or refusal.get("type")
            error = {"code": code, "message": refusal["message"], "param": refusal.get("param")}
        request_id = f"req_{request.digest[:32]}"
        response = {"status_code": reply.status, "request_id": request_id, "body": reply.body}
    return {
        "id": _record_id(request),
        "custom_id": request.custom_id,
        "response": response,
        "error": error and error | {"line": request.line},
        "lockstep": {
            "version": VERSION,
            "model": served.base,
            "system_fingerprint": served.fingerprints[served.base],
            "request_sha256": request.digest,
            "input_sha256": source.digest,
        },
    }


def record_line(fields: Json) -> bytes:
    # ASCII, so that no reader splits a line at U+2028, and no terminal obeys what `cat` shows it.
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def is_cut_line(data: bytes, request: Request) -> bool:
    """Whether this could be the start of the request's result, which a kill has cut short."""
    opening = record_line({"id": _record_id(request)}).removesuffix(b"}\n")
    # After a power cut, a file may end in zeros.
    return not data.endswith(b"\n") and opening.startswith(data.rstrip(b"\0")[: len(opening)])


def stored_lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number."""
    file.seek(0)
    for number, data in enumerate(file, 1):
        if data.removeprefix(b"\xef\xbb\xbf").strip():
            yield number, data


def read_record(data: bytes) -> Record:
    try:
        fields = json.loads(data.decode("utf-8-sig"), object_pairs_hook=_without_repeats)
    except NotARecordError:
        raise
    except (ValueError, RecursionError):
        raise NotARecordError("is not a whole line of JSON in UTF-8") from None
    version = field(fields, "lockstep", "version")
    if type(version) is int and version > VERSION:
        raise NewerVersionError(
            f"has format version {quoted(version)}, and this release reads up to {VERSION}"
        )
    names = ("request_sha256", "input_sha256", "model", "system_fingerprint")
    values = [field(fields, "lockstep", name) for name in names]
    whole = version == VERSION and all(isinstance(it, str) for it in values)
    if not whole or not isinstance(fields.get("custom_id"), str | None):
        raise NotARecordError("is not a result that lockstep batch wrote")
    return Record(fields, fields.get("custom_id"), *values)


def _record_id(request: Request) -> str:
    return f"batch_req_{request.digest[:32]}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    """Parsers differ in which of two values they keep, so one could escape being verified."""
    if len(fields := dict(pairs)) < len(pairs):
        raise NotARecordError("has the same key twice in one object")
    return fields
