"""The limits that the gateway and the gRPC services share, and the words that refuse a request."""

from typing import Any

from lockstep.errors import InvalidRequestError
from lockstep.settings import Settings, flag_name


def over_limit(found: str, setting: str, limit: int) -> str:
    return f"{found}, over the limit of {limit} ({flag_name(setting)})."


def check_message_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_bytes:
        found = f"The message has {size} bytes"
        raise InvalidRequestError(over_limit(found, "max_body_bytes", settings.max_body_bytes))


def is_deeper(document: dict[str, Any], limit: int) -> bool:
    """Whether parsed JSON has more than `limit` levels of objects and arrays."""
    level: list[Any] = [document]
    for _ in range(limit):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return False
    return True
