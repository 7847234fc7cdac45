"""Prints rows as they come, for a person or for a program. Each way returns the rows."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from lockstep.check.findings import Row, Verdict
from lockstep.check.server import Server


def as_table(servers: Sequence[Server], coming: Iterable[Row]) -> list[Row]:
    for verb, server in zip(("Checking", "Against"), servers, strict=False):
        print(printable(f"{verb} {server.model} at {server.url}{server.route}"))
    print(flush=True)
    rows = []
    for row in coming:
        verdict = row.verdict.upper() if row.verdict.is_failure else row.verdict
        print(f"{verdict:<15}{row.probe:<16}{row.claim}", flush=True)
        rows.append(row)
    for row in rows:
        if row.detail:
            print(f"\n{row.probe}: {printable(row.detail)}")
        for curl in row.curl if row.verdict.is_failure else ():
            print(f"  {curl}")
    counts = Counter(row.verdict for row in rows)
    print("\n" + ", ".join(f"{counts[it]} {it}" for it in Verdict if counts[it]))
    return rows


def as_json(servers: Sequence[Server], coming: Iterable[Row]) -> list[Row]:
    rows = list(coming)
    document = {
        "servers": [{"url": it.url + it.route, "model": it.model} for it in servers],
        "ok": not any(row.verdict.is_failure for row in rows),
        "results": list(map(asdict, rows)),
    }
    print(json.dumps(document, indent=2))
    return rows


def printable(text: str) -> str:
    """A server's words stay text: they may hold escapes that a terminal would obey."""
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)
