"""The tools of `tool_models` in each dialect's shape, and ways to read a dialect's replies."""

import json

from lockstep.v1.generator_pb2 import GenerateRequest
from tests.support.scripted_gateway import HI
from tests.support.tool_models import NOTE, TWO_CALLS, WEATHER

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
#: The least that each route takes.
BASES = {RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": HI, "max_tokens": 500}}

RESPONSES_TOOLS = [{"type": "function", **it} for it in (WEATHER, NOTE)]
MESSAGES_TOOLS = [
    {"name": it["name"], "description": it["description"], "input_schema": it["parameters"]}
    for it in (WEATHER, NOTE)
]
THINKS_AND_CALLS = f"<think>\nTwo.\n</think>\n\nOne moment.\n{TWO_CALLS['hermes']}"


def events_of(gateway, path, **body):
    response = gateway.post(path, body | {"stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *texts, rest = response.text.split("\n\n")
    assert rest == ""
    events = []
    for text in texts:
        if not text.startswith(":"):
            name, data = text.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events


def without_id(request):
    """What decides a sequence's tokens, and more."""
    copy = GenerateRequest()
    copy.CopyFrom(request)
    copy.ClearField("request_id")
    return copy
