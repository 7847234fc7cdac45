"""What the soak sends: good requests of every kind, and bad ones with the status each must get."""

import json

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
WORDS = ["Hello", " world", " the", " Carol", " has", "\n", " é", "日本", "😀", "def", " 20"]
# Several pages long, so that requests meet in the cache.
PREAMBLES = ["", "", "You are terse. " * 6, "Answer in French, always. " * 5]

# Each is taken by a third of the requests, independently.
_OPTIONS = [
    lambda rng: {"temperature": rng.choice([0, 0.7, 1.3])},
    lambda rng: {"top_k": rng.randrange(1, 50), "top_p": rng.choice([0.5, 0.95])},
    lambda rng: {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.3},
    lambda rng: {"n": rng.choice([2, 3])},
    lambda rng: {"stop": rng.sample(["e", "a ", "\ufffd\ufffd\ufffd", "\ufffdx", "to", "é"], 2)},
    lambda rng: {"logit_bias": {str(rng.randrange(200)): 4}, "min_tokens": 2},
    lambda rng: {"prompt_logprobs": rng.randrange(2)},
    lambda rng: {"cache_salt": rng.choice("abc"), "speculate": rng.random() < 0.5},
]
_BAD_FIELDS = [
    {"prompt": []},
    {"prompt": [2**32]},
    {"prompt": [5, 99999]},
    {"prompt": "a\ud800"},
    {"prompt": [5] * 5000},
    {"temperature": float("nan")},
    {"top_p": 2},
    {"seed": 10**25},
    {"n": 129},
    {"logprobs": 21},
    {"stop": list("abcdefghijklmnopqrstuvwxyz0123456")},
    {"logit_bias": {"99999": 1}},
    {"best_of": 2},
]


def good_request(rng):
    """A path and a body."""

    def text():
        return rng.choice(PREAMBLES) + "".join(rng.choices(WORDS, k=rng.randrange(1, 20)))

    body = {"seed": rng.randrange(2**53), "max_tokens": rng.randrange(2, 64)}
    body["return_token_ids"] = True
    for option in _OPTIONS:
        if rng.random() < 1 / 3:
            body |= option(rng)
    if rng.random() < 0.4:
        messages = [{"role": "user", "content": text()}]
        return CHAT, body | {"messages": messages, "logprobs": True, "top_logprobs": 2}
    prompt = rng.choice([text(), [text(), text()], list(text().encode())])
    return COMPLETIONS, body | {"prompt": prompt, "logprobs": 1, "echo": rng.random() < 0.3}


def bad_request(rng):
    """The bytes of a body for completions, and its status."""
    if rng.random() < 0.2:
        return rng.choice([b"", b"{", b"\xff\xfe{", b"[" * 5000, rng.randbytes(200)]), 400
    if rng.random() < 0.1:
        return b'{"prompt": "Hi", "model": "another"}', 404
    body = {"prompt": "Hi", "stream": rng.random() < 0.5} | rng.choice(_BAD_FIELDS)
    return json.dumps(body).encode(), 400
