"""What `verify` can say of a line."""

from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    VERIFIED = "verified"
    FAILED = "failed"
    CANNOT_TELL = "cannot tell"


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    place: str
    """FILE:LINE, and the `custom_id` if there is one."""
    detail: str = ""
    count: int = 1
    """How many lines in a row it is about."""
