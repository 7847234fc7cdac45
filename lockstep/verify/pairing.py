"""Matches results to requests: each request must have one result, in the input's order."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from lockstep.batch.records import (
    NewerVersionError,
    NotARecordError,
    Record,
    read_record,
    stored_lines,
)
from lockstep.batch.requests import Request, Requests, quoted
from lockstep.verify.findings import Finding, Verdict


@dataclass(frozen=True)
class Pair:
    request: Request
    record: Record
    place: str


def paired(requests: Requests, results: BinaryIO, path: str) -> Iterator[Pair | Finding]:
    """Results are matched by `custom_id`, so one missing line does not fail all that follow."""
    seen = bytearray(len(requests))
    previous, has_newer = -1, False
    for number, data in stored_lines(results):
        try:
            record = read_record(data)
        except NotARecordError as error:
            has_newer |= (newer := isinstance(error, NewerVersionError))
            verdict = Verdict.CANNOT_TELL if newer else Verdict.FAILED
            yield Finding(verdict, f"{path}:{number}", f"The line {error}.")
            continue
        place = _place(path, number, record.custom_id)
        if record.custom_id is None:
            request = requests.unnamed_after(previous)
        else:
            request = requests.named(record.custom_id)
        if request is None:
            yield Finding(Verdict.FAILED, place, f"{requests.path} has no such request.")
            continue
        if seen[request.position]:
            yield Finding(Verdict.FAILED, place, "This request already has a result.")
            continue
        if request.position < previous:
            detail = "It is out of order: its request comes before that of the result above it."
            yield Finding(Verdict.FAILED, place, detail)
        else:
            yield Pair(request, record, place)
        seen[previous := request.position] = True
    if not has_newer:  # Else the missing results may be among the lines that could not be read.
        yield from _missing(requests, seen, path)


def _missing(requests: Requests, seen: bytearray, path: str) -> Iterator[Finding]:
    for gap in re.finditer(b"\0+", seen):
        first, count = requests.at(gap.start()), gap.end() - gap.start()
        assert first is not None
        others = f", nor for the {count - 1} after it" if count > 1 else ""
        place = _place(requests.path, first.line, first.custom_id)
        yield Finding(
            Verdict.FAILED, place, f"{path} has no result for this request{others}.", count
        )


def _place(path: str, number: int, custom_id: str | None) -> str:
    return f"{path}:{number}" + ("" if custom_id is None else f" {quoted(custom_id)}")
