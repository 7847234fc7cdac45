"""How every command starts, and how it says that it cannot."""

import logging
import os
import sys
from collections.abc import Callable, Sequence

from lockstep.settings import Settings, parse_settings


class StartupError(Exception):
    """A command cannot start. The message is one sentence for the user, shown with no traceback."""


def run_command(
    command: str, run: Callable[[Settings], None], argv: Sequence[str] | None = None
) -> None:
    """Parse the command's settings, set up its log and run it."""
    settings = parse_settings(command, argv)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Else it logs each replica that stops.
    logging.basicConfig(format=f"%(asctime)s {command}: %(message)s", datefmt="%H:%M:%S")
    for package in ("lockstep", f"lockstep_{command}"):
        logging.getLogger(package).setLevel(settings.log_level.upper())
    try:
        run(settings)
    except StartupError as error:
        sys.exit(f"lockstep {command}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
