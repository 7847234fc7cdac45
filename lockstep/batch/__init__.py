"""`lockstep batch`: runs a file of requests, and can be killed and started again at any time."""

import asyncio
from functools import partial

from lockstep._service.startup import StartupError
from lockstep.batch.connecting import with_server
from lockstep.batch.ordering import run_in_order
from lockstep.batch.records import record_fields, record_line
from lockstep.batch.requests import Request, Requests, reading_requests
from lockstep.batch.results import Results, writing_results
from lockstep.batch.routes import ROUTES, Json
from lockstep.batch.server import Server
from lockstep.batch.terminal import plain_errors, progress_bar, say
from lockstep.settings import Settings

_ERRORS_SHOWN = 10


def batch(settings: Settings) -> None:
    # Both files are checked first, since a model may take minutes to load.
    with (
        plain_errors(),
        reading_requests(settings.input_file, settings.max_body_bytes) as requests,
        writing_results(settings.output_file, requests) as results,
    ):
        asyncio.run(with_server(settings, partial(_run, settings, requests, results)))
    answered = results.count - results.errors
    say(f"{settings.output_file} is complete: {answered} answered, {results.errors} refused.")


async def _run(settings: Settings, requests: Requests, results: Results, server: Server) -> None:
    results.resume(server.served)
    requests.check_some_ask_for(server.served.fingerprints)
    if results.count:
        say(f"{settings.output_file} already has {results.count} of {len(requests)} results.")

    async def answer(request: Request) -> tuple[bytes, Json | None]:
        reply = None
        if not request.problem:
            body = ROUTES[request.url].body(request.body)
            reply = await server.ask(request.line, request.url, body)
        fields = record_fields(request, reply, requests, server.served)
        bar.update()
        return record_line(fields), fields["error"]

    def write(outcome: tuple[bytes, Json | None]) -> None:
        line, error = outcome
        results.append(line, is_error=error is not None)
        if error and results.errors <= _ERRORS_SHOWN:
            say(f"{requests.path}:{error['line']}: {error['message']}")

    with progress_bar(len(requests), results.count) as bar:
        try:
            pending = requests.starting_at(results.count)
            await run_in_order(pending, answer, write, settings.max_concurrency)
        except StartupError as error:
            raise StartupError(
                f"{error} {settings.output_file} has {results.count} of {len(requests)} results, "
                "and the same command carries on from there."
            ) from None
