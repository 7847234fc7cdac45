"""Asks a tokenizer service for a chat with tools, and has it read or constrain a reply."""

import json
from types import SimpleNamespace

from llguidance import LLMatcher, LLTokenizer, grammar_from

from lockstep.v1 import tokenizer_pb2 as pb
from tests.support.tool_models import ANYTHING, NOTE, OSLO, WEATHER

END = 2
BOTH = [("weather", OSLO), ("note", ANYTHING)]
REQUIRED = {"tool_choice": pb.TOOL_CHOICE_REQUIRED}


def tool(function, **changes):
    fields = {**function, **changes}
    return pb.Tool(parameters_json=json.dumps(fields.pop("parameters")), **fields)


def ask(tokenizer, *messages, **options):
    options.setdefault("tools", [tool(WEATHER), tool(NOTE)])
    return tokenizer.chat(*messages or ["Hi"], **options)


def round_trip(result="Cold."):
    calls = [pb.ToolCall(id=f"call_{n}", name=n, arguments=it) for n, it in BOTH]
    results = [{"role": "tool", "content": result, "tool_call_id": it.id} for it in calls]
    return ["Hi", {"role": "assistant", "tool_calls": calls}, *results]


def read(tokenizer, said, cuts=(), asking=None, **options):
    encoded = ask(tokenizer, **asking or {})
    ids = tokenizer.ids(said) if isinstance(said, str) else said
    reply = tokenizer.complete(list(encoded.ids), ids, cuts, reading=encoded.reading, **options)
    deltas = [chunk.delta for chunk in reply.chunks]
    calls, call_ids = [], []
    for call in (call for delta in deltas for call in delta.tool_calls):
        assert (call.index == len(calls)) == bool(call.name) == bool(call.id)
        if call.name:
            calls.append((call.name, ""))
            call_ids.append(call.id)
        calls[call.index] = (calls[call.index][0], calls[call.index][1] + call.arguments)
    return SimpleNamespace(
        content="".join(it.content for it in deltas),
        reasoning="".join(it.reasoning for it in deltas),
        calls=calls,
        ids=call_ids,
        complete=deltas[-1].calls_complete,
    )


def allows(tokenizer, encoded, said):
    vocabulary = LLTokenizer((tokenizer.model / "tokenizer.json").read_text(), eos_token=END)
    matcher = LLMatcher(vocabulary, grammar_from("grammar", encoded.grammar), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    for token in [*tokenizer.ids(said), END]:
        if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
            return False
        matcher.consume_token(token)
    return True
