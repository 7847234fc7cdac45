"""Reads a model's JSON files."""

import json
from pathlib import Path
from typing import Any

from lockstep._service.hub import first_line
from lockstep._service.startup import StartupError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # Given bytes, it skips a BOM.
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read ({first_line(error)}).") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
