"""Joined chunks equal the plain reply, however the tokens arrive."""

import itertools
import random

import pytest

from tests.support.scripted_gateway import CHAT, COMPLETIONS, HI, error_of
from tests.support.scripted_stack import byte_ids

BOTH_TOKENIZERS = pytest.mark.parametrize("served", ["byte_level", "sentencepiece"], indirect=True)
WORDS = ["Hello", " world", " ", "\n", "é", "日本", "😀", "a", "<|im_end|>", "</s>", "\x04"]


def add(whole, part):
    """Strings and lists grow; anything else is given at most once."""
    if whole is None or part is None:
        return part if whole is None else whole
    if isinstance(whole, dict):
        return {name: add(whole.get(name), part.get(name)) for name in whole | part}
    assert isinstance(whole, str | list), f"{whole!r} was given again, as {part!r}"
    return whole + part


def joined(chunks):
    head = ("id", "object", "created", "model", "system_fingerprint", "seed")
    assert len({tuple(chunk[name] for name in head) for chunk in chunks}) == 1
    assert chunks[-1]["choices"] == []
    reply, choices = {}, {}
    for chunk in chunks:
        for part in chunk.pop("choices"):
            index = part.pop("index")
            assert not choices.get(index, {}).get("finish_reason")
            choices[index] = add(choices.get(index), part)
        reply = add(reply, {name: it for name, it in chunk.items() if name not in head})
    for choice in choices.values():
        if "delta" in choice:
            choice["message"] = {**choice.pop("delta"), "refusal": None}
    reply["choices"] = [{"index": index, **choices[index]} for index in sorted(choices)]
    return reply | {name: chunks[0][name] for name in head[3:]}


def assert_stream_equals_plain(gateway, path, **body):
    plain = gateway.reply(path, **body)
    chunks = gateway.chunks(path, **body, stream_options={"include_usage": True})
    for name in ("id", "object", "created"):
        del plain[name]
    assert joined(chunks) == plain, body
    return plain


def random_request(rng, vocab_size):
    def text():
        return "".join(rng.choices(WORDS, k=rng.randint(1, 6)))

    def ids():
        return rng.choices(range(vocab_size), k=rng.randint(1, 9))

    optional = {
        "n": rng.randint(1, 3),
        "stop": [text()[:3] for _ in range(rng.randint(0, 3))] + rng.sample("abcdefgh", 3),
        "stop_token_ids": ids(),
        "prompt_logprobs": rng.randint(0, 3),
        "min_tokens": 0,
        "ignore_eos": True,
        "include_stop_str_in_output": True,
        "skip_special_tokens": False,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "return_speculation": True,
    }
    body = {name: it for name, it in optional.items() if rng.random() < 0.5}
    body |= {"seed": rng.getrandbits(63), "max_tokens": rng.choice([0, 1, 5, 30])}
    if rng.random() < 0.5:
        body |= rng.choice([{}, {"logprobs": True, "top_logprobs": rng.randint(0, 4)}])
        return CHAT, {**body, "messages": [{"role": "user", "content": text()}]}
    body |= {"echo": rng.random() < 0.5, "logprobs": rng.choice([None, 0, 1, 4])}
    return COMPLETIONS, {**body, "prompt": rng.choice([text(), ids(), [text(), text()], [ids()]])}


@BOTH_TOKENIZERS
def test_joined_chunks_equal_the_plain_reply(gateway, generator):
    rng, sizes = random.Random(20), random.Random(21)
    generator.message_sizes = lambda: iter(lambda: sizes.randint(1, 5), None)
    endings = set()
    for _ in range(100):
        script = byte_ids("".join(rng.choices(WORDS, k=9)))
        generator.says = rng.choice([None, script])
        path, body = random_request(rng, generator.vocab_size)
        plain = assert_stream_equals_plain(gateway, path, **body)
        endings |= {(it["finish_reason"], type(it["stop_reason"])) for it in plain["choices"]}
    assert endings >= {("length", type(None)), ("stop", str), ("stop", int)}


def test_a_request_large_enough_to_leave_the_event_loop(gateway):
    messages = [{"role": "user", "content": "", "unread": " " * 64}] * 1001
    body = {"seed": 1, "n": 2, "max_tokens": 2, "prompt_logprobs": 1}
    plain = assert_stream_equals_plain(gateway, CHAT, messages=messages, **body)
    assert len(plain["prompt_logprobs"]) == gateway.reply("/tokenize", messages=messages)["count"]
    for last, param in (
        ({}, "messages[1001].role"),
        (HI[0] | {"name": "\ud800"}, "messages[1001].name"),
    ):
        assert error_of(gateway.post(CHAT, {"messages": [*messages, last]}))["param"] == param


@BOTH_TOKENIZERS
def test_output_cut_inside_a_character(gateway, generator):
    """SGLang #31598: CJK and emoji, cut at every length."""
    data = "日本😀!".encode()
    generator.says = byte_ids(data)
    for length in range(len(data) + 1):
        body = {"prompt": "Hi", "max_tokens": length, "logprobs": 0, "seed": 1}
        (choice,) = assert_stream_equals_plain(gateway, COMPLETIONS, **body)["choices"]
        assert choice["text"] == data[:length].decode(errors="replace")


@pytest.mark.parametrize(
    ("max_tokens", "text", "tokens", "reason"),
    [(9, "a", ["a", "", "", ""], "stop"), (3, "aEN", ["a", "E", "N"], "length")],
)
def test_text_and_logprobs_are_held_together(gateway, generator, max_tokens, text, tokens, reason):
    """vLLM #3574, #31135: a stop string across tokens, and one that nearly matches at the end."""
    generator.says = byte_ids("aEND")
    chunks = gateway.chunks(COMPLETIONS, prompt="Hi", stop="END", logprobs=0, max_tokens=max_tokens)
    parts = [chunk["choices"][0] for chunk in chunks]
    assert all(part["text"] == "".join(part["logprobs"]["tokens"]) for part in parts)
    assert [token for part in parts for token in part["logprobs"]["tokens"]] == tokens
    assert ("".join(part["text"] for part in parts), parts[-1]["finish_reason"]) == (text, reason)


@pytest.mark.parametrize("size", range(1, 9))
def test_a_stop_string_at_the_length_limit_is_a_stop(gateway, generator, size):
    """SGLang #28802: a stop and the length in one run of tokens."""
    generator.says, generator.message_sizes = byte_ids("abcdef"), lambda: itertools.repeat(size)
    for max_tokens in (4, 6):
        body = {"prompt": "Hi", "stop": "cd", "max_tokens": max_tokens, "seed": 1}
        reply = assert_stream_equals_plain(gateway, COMPLETIONS, **body)
        (choice,) = reply["choices"]
        assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (
            "ab",
            "stop",
            "cd",
        )
        assert reply["usage"]["completion_tokens"] == 4


def test_each_chat_choice_opens_with_its_role_in_order(gateway):
    chunks = gateway.chunks(CHAT, messages=HI, n=3, max_tokens=2, logprobs=True)
    parts = [chunk["choices"][0] for chunk in chunks]
    delta = {"role": "assistant", "content": "", "reasoning": None, "reasoning_content": None}
    nulls = dict.fromkeys(["logprobs", "finish_reason", "stop_reason", "token_ids", "drafted"])
    nulls["fingerprints"] = None
    assert parts[:3] == [{"index": at, "delta": delta, **nulls} for at in range(3)]
    assert not any("role" in part["delta"] for part in parts[3:])
    assert not any("usage" in chunk for chunk in chunks)


def test_continuous_usage_counts_each_choice_so_far(gateway, generator):
    generator.says = byte_ids("a")
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = gateway.chunks(CHAT, messages=HI, n=2, max_tokens=9, stream_options=options)
    counts = [0, 0]
    for chunk in chunks:
        (part,) = chunk["choices"]
        counts[part["index"]] += len(part["delta"]["content"])
        assert chunk["usage"]["completion_tokens"] == counts[part["index"]]
        assert chunk["usage"]["prompt_tokens"] == last["usage"]["prompt_tokens"]
    assert last["usage"]["completion_tokens"] == 18
