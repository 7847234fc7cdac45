"""The `lockstep` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial

from lockstep._service.commands import require_installed, service_command, service_environment
from lockstep._service.startup import run_command
from lockstep.settings import Settings

_COMMANDS = (
    ("serve", "run all three services, supervised"),
    ("tokenizer", "run the tokenizer service (gRPC)"),
    ("generator", "run the generator service (gRPC)"),
    ("gateway", "run the OpenAI-compatible gateway (HTTP)"),
    ("check", "audit an OpenAI-compatible server from outside"),
    ("batch", "run a file of requests in OpenAI's batch format"),
    ("verify", "check that a batch's results are this model's"),
)


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="lockstep",
        description="An LLM server whose tokens and logprobs depend on the request alone.",
        epilog="`lockstep COMMAND --help` lists a command's options.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, meaning in _COMMANDS:
        commands.add_parser(name, help=meaning)
    command, arguments = parser.parse_args(argv[:1]).command, argv[1:]
    in_this_process = {"serve": _serve, "check": _check, "batch": _batch, "verify": _verify}
    run_command(command, in_this_process.get(command) or partial(_become, command), arguments)


def _serve(settings: Settings) -> None:
    # Imported late, with the hub's client and gRPC behind it, so that --help is quick.
    from lockstep.cli.serve import serve

    serve(settings)


def _check(settings: Settings) -> None:
    from lockstep.check import check

    check(settings)


def _batch(settings: Settings) -> None:
    from lockstep.batch import batch

    batch(settings)


def _verify(settings: Settings) -> None:
    from lockstep.verify import verify

    verify(settings)


def _become(service: str, settings: Settings) -> None:
    """Replace this process, so that signals and the exit status are the service's own."""
    require_installed(service)
    # Not as arguments: any user of the machine can read those, and one may be the API key.
    environment = service_environment(service, settings, os.environ)
    os.execve(sys.executable, service_command(service), environment)
