"""What a batch must know of each generating route: how to ask for tokens, and where they are.

A stored reply may have been forged, so nothing here trusts a reply's shape.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

Json = dict[str, Any]

_PREDICTION_COUNTS = ("accepted_prediction_tokens", "rejected_prediction_tokens")


@dataclass(frozen=True)
class Tokens:
    """One choice's."""

    ids: list[Any]
    logprobs: list[Any]


@dataclass(frozen=True)
class Route:
    asks: Mapping[str, object]
    """The fields that make a reply carry its logprobs."""
    logprobs: Callable[[Json], list[Any]]
    """Those of a choice, with an echoed prompt's first."""

    def body(self, given: Json) -> Json:
        """The request, asking for all that `verify` needs."""
        # The server's default for logprobs_mode is not part of its fingerprint.
        wanted = {"return_token_ids": True, "logprobs_mode": "raw", **self.asks}
        unset = {
            name: value
            for name, value in wanted.items()
            if given.get(name) is None or (value is True and given[name] is False)
        }
        return given | unset

    def tokens(self, reply: object) -> list[Tokens]:
        found = []
        for choice in choices_of(reply):
            ids, logprobs = _list(choice, "token_ids"), self.logprobs(choice)
            found.append(Tokens(ids, logprobs[max(len(logprobs) - len(ids), 0) :]))
        return found


def field(document: object, *path: str) -> Any:
    """None unless the whole path is there."""
    for name in path:
        document = document.get(name) if isinstance(document, dict) else None
    return document


def choices_of(reply: object) -> list[Json]:
    """On the routes that have one choice, the reply itself has a choice's fields."""
    choices = _list(reply, "choices") or [reply]
    return [it if isinstance(it, dict) else {} for it in choices]


def remove_timing(reply: Json, digest: str) -> None:
    """Take out what tells how and when a reply was computed, which differs from run to run."""
    reply["id"] = reply["id"].rstrip("0123456789abcdef") + digest[:32]
    reply |= dict.fromkeys(reply.keys() & {"created", "created_at", "completed_at"}, 0)
    for choice in choices_of(reply):
        choice["drafted"] = None
    usage = reply["usage"]
    usage.pop("completion_tokens_details", None)  # It holds only the prediction's counts.
    for counts in (usage, *(it for it in usage.values() if isinstance(it, dict))):
        for name in _PREDICTION_COUNTS:
            counts.pop(name, None)
        if "cached_tokens" in counts:
            counts["cached_tokens"] = 0
    if cached := usage.get("cache_read_input_tokens"):  # Anthropic's input_tokens omits these.
        usage |= {"input_tokens": usage["input_tokens"] + cached, "cache_read_input_tokens": 0}


def _list(document: object, *path: str) -> list[Any]:
    return found if isinstance(found := field(document, *path), list) else []


def _completion_logprobs(choice: Json) -> list[Any]:
    return _list(choice, "logprobs", "token_logprobs")


def _chat_logprobs(choice: Json) -> list[Any]:
    return [field(token, "logprob") for token in _list(choice, "logprobs", "content")]


def _response_logprobs(reply: Json) -> list[Any]:
    parts = (part for item in _list(reply, "output") for part in _list(item, "content"))
    return [field(token, "logprob") for part in parts for token in _list(part, "logprobs")]


def _message_logprobs(reply: Json) -> list[Any]:
    return [field(token, "logprob") for token in _list(reply, "logprobs")]


ROUTES: Mapping[str, Route] = MappingProxyType(
    {
        "/v1/chat/completions": Route({"logprobs": True}, _chat_logprobs),
        "/v1/completions": Route({"logprobs": 0}, _completion_logprobs),
        "/v1/responses": Route({"logprobs": True}, _response_logprobs),
        "/v1/messages": Route({"logprobs": True}, _message_logprobs),
    }
)
