"""Fits tools, calls and results to a template, as plain text where it has no place for them."""

import json
import re
from collections.abc import Iterator
from itertools import groupby

from lockstep_tokenizer.tools.dialect import Dialect, Json
from lockstep_tokenizer.tools.forms import Form

# Llama 3 calls a tool's result `ipython`.
_RESULT_ROLES = ("tool", "ipython")


def arrange(
    dialect: Dialect, messages: list[Json], tools: list[Json]
) -> tuple[list[Json], list[Json] | None]:
    """The template's `messages` and `tools`. Special tokens' text must be hidden already."""
    if any("tool_calls" in it or it["role"] == "tool" for it in messages):
        if not dialect.takes_calls:
            messages = list(_as_text(dialect, messages))
        elif not dialect.takes_parallel_calls:
            messages = list(_one_call_a_turn(messages))
        if dialect.takes_calls and dialect.form.short_ids:
            messages = [_with_short_ids(dialect.form, it) for it in messages]
    if tools and not dialect.takes_tools:
        return _with_description(dialect, messages, tools), None
    return messages, tools or None


def _with_description(dialect: Dialect, messages: list[Json], tools: list[Json]) -> list[Json]:
    listing = "\n".join(json.dumps(it["function"], ensure_ascii=False) for it in tools)
    example = dialect.form.write([("tool_name", {"parameter": "value"})])
    text = (
        f"You can use these tools:\n{listing}\n\nTo use one, reply in this form:\n{example}\n\n"
        "Once you have its result, tell the user the answer in plain words."
    )
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if dialect.takes_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first.get('content', '')}"}, *rest]


def _as_text(dialect: Dialect, messages: list[Json]) -> Iterator[Json]:
    """Results and the user's words after them share a turn, since roles may have to alternate."""
    for from_user, group in groupby(messages, lambda it: it["role"] in ("tool", "user")):
        run = list(group)
        if from_user and not dialect.takes_only_results and any(it["role"] == "tool" for it in run):
            yield {"role": "user", "content": "\n".join(map(_users_text, run))}
            continue
        for message in run:
            if "tool_calls" not in message:
                yield message
                continue
            functions = [call["function"] for call in message["tool_calls"]]
            calls = dialect.form.write([(it["name"], it.get("arguments", {})) for it in functions])
            content = "\n".join(filter(None, [message.get("content"), calls]))
            yield {"role": message["role"], "content": content}


def _users_text(message: Json) -> str:
    content: str = message["content"]
    return f"<tool_response>\n{content}\n</tool_response>" if message["role"] == "tool" else content


def _one_call_a_turn(messages: list[Json]) -> Iterator[Json]:
    """Parallel calls become consecutive turns, each followed by its own result."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: dict[str | None, list[Json]] = {}
        while at < len(messages) and messages[at]["role"] in _RESULT_ROLES:
            results.setdefault(messages[at].get("tool_call_id"), []).append(messages[at])
            at += 1
        for call in calls:
            yield message | {"tool_calls": [call]}
            yield from results.pop(call.get("id", ""), ())
            message = {"role": message["role"], "content": ""}
        for unmatched in results.values():
            yield from unmatched


def _with_short_ids(form: Form, message: Json) -> Json:
    def short(given: str) -> str:
        return given if re.fullmatch("[A-Za-z0-9]{9}", given) else form.call_id(given.encode())

    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [it | {"id": short(it.get("id", ""))} for it in calls]}
    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    return message
