"""A reasoning item's `encrypted_content`, which is all that some clients send back of it.

Here it is only encoded: the same item has the text in the clear.
"""

import base64
from contextlib import suppress

from lockstep.errors import InvalidRequestError

_PREFIX = "lockstep:"


def encoded(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def decoded(param: str, content: str) -> str:
    with suppress(ValueError):
        if content.startswith(_PREFIX):
            return base64.b64decode(content.removeprefix(_PREFIX), validate=True).decode()
    message = f"{param} was not written by Lockstep, which cannot read it. Leave the item out."
    raise InvalidRequestError(message, param)
