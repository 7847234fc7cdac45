"""`lockstep check`: audits any OpenAI-compatible server, from outside."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial

from lockstep._service.startup import StartupError
from lockstep.check import report
from lockstep.check.findings import Finding, Row, Verdict
from lockstep.check.probes import COMPARISONS, PROBES
from lockstep.check.server import Server
from lockstep.settings import Settings


def check(settings: Settings) -> None:
    """Run every probe and print what it found. Exits with status 1 if one failed."""
    with ExitStack() as stack:
        servers = [stack.enter_context(closing(server)) for server in _servers(settings)]
        for server in servers:
            try:
                server.discover()
            except Finding as finding:
                cause = report.printable(finding.detail)
                raise StartupError(f"Cannot check {server.url}: {cause}") from None
        show = report.as_json if settings.json else report.as_table
        rows = show(servers, _rows(*servers))
    if any(row.verdict.is_failure for row in rows):
        sys.exit(1)


def _servers(settings: Settings) -> Iterator[Server]:
    server = partial(Server, model=settings.model, timeout=settings.timeout_seconds)
    yield server(settings.url, settings.api_key, "api_key")
    if settings.against:
        key = settings.against_api_key or settings.api_key
        yield server(settings.against, key, "against_api_key")


def _rows(server: Server, other: Server | None = None) -> Iterator[Row]:
    for name, claim, probe in PROBES:
        yield _row(name, claim, partial(probe, server))
    if other:
        for name, claim, comparison in COMPARISONS:
            yield _row(name, claim, partial(comparison, server, other))


def _row(name: str, claim: str, probe: Callable[[], None]) -> Row:
    try:
        probe()
    except Finding as finding:
        return Row(name, claim, finding.verdict, finding.detail, finding.curls)
    return Row(name, claim, Verdict.PASS)
