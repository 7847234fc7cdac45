"""The limits that the gateway and the gRPC services share, and the words that refuse a request."""

from typing import Any

from lockstep.errors import InvalidRequestError
from lockstep.settings import Settings, flag_name

# A message holds more than the body that it came from: offsets beside ids, a chat's rendered text,
# JSON written out again with spaces.
_MESSAGE_GROWTH = 4


def over_limit(found: str, setting: str, limit: int) -> str:
    return f"{found}, over the limit of {limit} ({flag_name(setting)})."


def over_context(max_model_len: int, found: str, param: str) -> InvalidRequestError:
    """Clients match these opening words, which are OpenAI's."""
    return InvalidRequestError(
        f"This model's maximum context length is {max_model_len} tokens, but {found}.", param
    )


def check_prompt_length(length: int, max_model_len: int, param: str) -> None:
    if length > max_model_len:
        raise over_context(max_model_len, f"the prompt has {length}", param)


def check_count(name: str, count: int, setting: str, settings: Settings) -> None:
    """Refuses a list, such as `messages`, by its length alone."""
    if count > (limit := getattr(settings, setting)):
        raise InvalidRequestError(over_limit(f"{name} has {count} items", setting, limit), name)


def check_message_size(size: int, settings: Settings, written: int = 0) -> None:
    """`written` counts the characters and ids that came from the user, in a message of `size`.

    Only those are held to --max-body-bytes, so that a request that the gateway has let in never
    fails on what the client and the services add to it.
    """
    limit = settings.max_body_bytes
    if written >= limit or size > _MESSAGE_GROWTH * max(limit, Settings.max_body_bytes):
        found = f"The message has {size} bytes"
        raise InvalidRequestError(over_limit(found, "max_body_bytes", limit))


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
