"""Reads the gateway's replies in a form that can be compared bit for bit."""

import json

from prometheus_client.parser import text_string_to_metric_families

# Set once, where the rest of a choice grows from chunk to chunk.
_WHOLE = ("index", "role", "finish_reason", "stop_reason")


class BrokenStreamError(Exception):
    """A stream had an error event, or no end."""


def essence(reply):
    """All of a plain reply that the promise covers."""
    return _essence(reply, reply["choices"], reply["usage"])


def joined(lines):
    """The same of a stream with `include_usage`, from its lines."""
    events = [line.removeprefix("data: ") for line in lines if line]
    chunks = [json.loads(event) for event in events[:-1]]
    if events[-1:] != ["[DONE]"] or any("error" in chunk for chunk in chunks):
        raise BrokenStreamError(events[-2:])
    choices = {}
    for chunk in chunks:
        for part in chunk["choices"]:
            if "delta" in part:
                part["message"] = part.pop("delta")
            _add(choices.setdefault(part["index"], {}), part)
    return _essence(chunks[0], [choices[index] for index in sorted(choices)], chunks[-1]["usage"])


def samples(page, name):
    """A metric's values on a /metrics page, by their labels' values."""
    return {
        tuple(sample.labels.values()): sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.name == name
    }


def _essence(head, choices, usage):
    counts = usage["prompt_tokens"], usage["completion_tokens"]
    return head["system_fingerprint"], head["seed"], counts, [_add({}, it) for it in choices]


def _add(whole, part):
    for name, value in part.items():
        if value is None:
            continue
        if isinstance(value, dict):
            _add(whole.setdefault(name, {}), value)
        elif name in _WHOLE or name not in whole:
            whole[name] = value
        else:
            whole[name] = whole[name] + value
    return whole
