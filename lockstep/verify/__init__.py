"""`lockstep verify`: did this model make these results, from these requests and seeds?"""

import asyncio
import sys
from collections import Counter
from functools import partial
from typing import BinaryIO

from lockstep._service.startup import StartupError
from lockstep.batch.connecting import with_server
from lockstep.batch.ordering import run_in_order
from lockstep.batch.requests import Requests, reading_requests
from lockstep.batch.results import reading_results
from lockstep.batch.server import Server
from lockstep.batch.terminal import plain_errors, progress_bar, say
from lockstep.settings import Settings
from lockstep.verify.findings import Finding, Verdict
from lockstep.verify.pairing import Pair, paired
from lockstep.verify.replay import replay

FAILED, COULD_NOT_RUN, CANNOT_TELL = 1, 2, 3


def verify(settings: Settings) -> None:
    """Print each result that does not hold. Returns only if all do."""
    counts = Counter[Verdict]()
    try:
        with (
            plain_errors(),
            reading_requests(settings.input_file, settings.max_body_bytes) as requests,
            reading_results(settings.output_file, requests) as results,
        ):
            asyncio.run(with_server(settings, partial(_run, settings, requests, results, counts)))
    except StartupError as error:
        say(f"lockstep verify: {error}")
        sys.exit(FAILED if counts[Verdict.FAILED] else COULD_NOT_RUN)
    say(", ".join(f"{counts[it]} {it}" for it in Verdict), sys.stdout)
    if counts[Verdict.FAILED]:
        sys.exit(FAILED)
    if counts[Verdict.CANNOT_TELL]:
        sys.exit(CANNOT_TELL)


async def _run(
    settings: Settings,
    requests: Requests,
    results: BinaryIO,
    counts: Counter[Verdict],
    server: Server,
) -> None:
    last_doubt = ""

    async def check(item: Pair | Finding) -> Finding:
        finding = item if isinstance(item, Finding) else await replay(item, requests, server)
        bar.update(finding.count)
        return finding

    def show(finding: Finding) -> None:
        nonlocal last_doubt
        counts[finding.verdict] += finding.count
        if finding.verdict is Verdict.CANNOT_TELL:
            if finding.detail == last_doubt:  # Another fingerprint would say so on every line.
                return
            last_doubt = finding.detail
        if finding.verdict is not Verdict.VERIFIED:
            say(f"{finding.place}: {finding.verdict}: {finding.detail}", sys.stdout)

    with progress_bar(len(requests)) as bar:
        items = paired(requests, results, settings.output_file)
        await run_in_order(items, check, show, settings.max_concurrency)
