"""Requests that could harm other callers, for a model with the tests' byte-level tokenizer."""

import json
from dataclasses import dataclass

from benchmarks.soak_requests import CHAT, COMPLETIONS


@dataclass(frozen=True)
class Heavy:
    name: str
    path: str
    bodies: list[bytes]
    """They are sent at the same time."""
    status: int = 200


def schema_request(rng, fields=1):
    """A one-token completion under a schema that no other has."""
    names = [f"field_{rng.randrange(10**9)}" for _ in range(fields)]
    properties = {name: {"type": "string", "pattern": f"^{name}[a-z]{{1,8}}$"} for name in names}
    schema = {"type": "object", "properties": properties, "required": names}
    return {"prompt": "Hi", "max_tokens": 1, "structured_outputs": {"json": schema}}


def heavy_requests(rng, context, answer_tokens):
    """With a context of 8,192, the sizes are those in the names."""
    long, half = 8000 * context // 8192, 4000 * context // 8192

    def heavy(name, *bodies, path=COMPLETIONS, status=200):
        texts = [json.dumps({"seed": 1} | body, separators=(",", ":")) for body in bodies]
        return Heavy(name, path, [text.encode() for text in texts], status)

    def ids(length):
        return rng.choices(range(3, 259), k=length)

    def text(length):
        return "".join(rng.choices("abcdefg ", k=length))

    scored = {"echo": True, "logprobs": 20}
    answers = {"n": 128, "max_tokens": answer_tokens, "ignore_eos": True}
    turn = {"role": "user", "content": "Hi"}
    words = "Hello world " * 1_350_000
    return [
        heavy("8,000 ids, n 128, echo, logprobs 20", {"prompt": ids(long), "n": 128, **scored}),
        heavy("8 prompts, n 128", {"prompt": [ids(20) for _ in range(8)], **answers}),
        heavy("64 prompts of 4,000 ids", {"prompt": [ids(half) for _ in range(64)]}),
        # They share most of their pages, which leaves the tokenizer with the work.
        heavy("256 long texts", {"prompt": [text(long)] * 256, "max_tokens": 1}),
        heavy(
            "scoring 200,000 tokens, logprobs 20",
            {"prompt": [ids(half) for _ in range(50)], "max_tokens": 0, **scored},
        ),
        heavy("16 new schemas", *(schema_request(rng, fields=100) for _ in range(16))),
        heavy("8,000,000 ids", {"prompt": [5] * 8_000_000}, status=400),
        heavy("16 MB of words", {"prompt": words}, status=400),
        heavy("16 MB with no space", {"prompt": "a" * len(words)}, status=400),
        heavy(
            "16 MB in a message", {"messages": [turn | {"content": words}]}, path=CHAT, status=400
        ),
        heavy("500,000 messages", {"messages": [turn] * 500_000}, path=CHAT, status=400),
        heavy("4,000,000 prompts", {"prompt": [[5]] * 4_000_000}, status=400),
        heavy("5,000,000 unknown values", {"prompt": "Hi", "x": [{}] * 5_000_000}, status=400),
    ]
