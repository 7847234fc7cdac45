"""What a probe can find."""

from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar


class Verdict(StrEnum):
    PASS = "pass"
    WRONG = "wrong"
    NOT_SUPPORTED = "not supported"
    NO_ANSWER = "no answer"

    @property
    def is_failure(self) -> bool:
        return self in (Verdict.WRONG, Verdict.NO_ANSWER)


class Finding(Exception):
    """Ends a probe. `curls` repeat the requests that led to it."""

    verdict: ClassVar[Verdict]

    def __init__(self, detail: str, *curls: str) -> None:
        super().__init__(detail)
        self.detail, self.curls = detail, tuple(dict.fromkeys(curls))


class Wrong(Finding):
    """The server took the request and got it wrong, or failed on it."""

    verdict = Verdict.WRONG


class NotSupported(Finding):
    """The server refused the request, or plainly left out what the probe looks at."""

    verdict = Verdict.NOT_SUPPORTED


class NoAnswer(Finding):
    """The server could not be reached, or would not let us in."""

    verdict = Verdict.NO_ANSWER


@dataclass(frozen=True)
class Row:
    probe: str
    claim: str
    verdict: Verdict
    detail: str = ""
    curl: tuple[str, ...] = ()
