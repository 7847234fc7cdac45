"""A request as a command that a user can paste."""

import json
import shlex
from collections.abc import Mapping


def curl_line(url: str, body: Mapping[str, object], key_variable: str | None = None) -> str:
    """The key is named by its variable, never written out."""
    key = f' -H "Authorization: Bearer ${key_variable}"' if key_variable else ""
    data = shlex.quote(json.dumps(body))
    return f"curl {shlex.quote(url)} -H 'Content-Type: application/json'{key} -d {data}"
