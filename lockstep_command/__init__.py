"""The `lockstep` command's entry point.

Unrelated projects also install a top-level `lockstep`, which may hide ours or overwrite its files.
This module is outside that package so that it can say so.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

_MARK = b'_DISTRIBUTION = "lockstep-serve"'


def main() -> None:
    # The file is read and not imported, so that another project's code does not run.
    origin = getattr(find_spec("lockstep"), "origin", None)
    if origin and Path(origin).is_file() and _MARK in Path(origin).read_bytes():
        from lockstep import cli

        return cli.main()
    state = f"at {origin} belongs to" if origin else "is missing, perhaps uninstalled along with"
    sys.exit(
        f"lockstep: The Python package `lockstep` {state} an unrelated project of the same name. "
        "Make a new virtual environment, and in your clone of Lockstep run "
        "pip install '.[generator]'."
    )
