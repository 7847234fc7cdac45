"""Large bodies and large replies: what is refused by its size, and what is written only once."""

import json
import random
import sys
import threading
import tracemalloc

import pytest

from lockstep.client._requests import checks
from lockstep.errors import InvalidRequestError
from lockstep.settings import Settings
from lockstep_gateway import body as body_module
from lockstep_gateway import large_json, logprobs, writing
from lockstep_gateway.large_json import ListLimits, parse_large
from lockstep_tokenizer import encoder
from lockstep_tokenizer.workers import Job
from tests.support.replies import essence, joined
from tests.support.scripted import MAX_MODEL_LEN
from tests.support.scripted_gateway import CHAT, COMPLETIONS, HI, error_of, gateway_over
from tests.support.scripted_stack import byte_ids, scripted_stack
from tests.support.tokenizers import write_byte_level_tokenizer
from tests.support.waiting import wait_until

TOOL = {"type": "function", "function": {"name": "f"}}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def never(*_):
    raise AssertionError("This work was to be spared.")


def post_compactly(gateway, path, body):
    return gateway.http.post(path, content=json.dumps(body, separators=(",", ":")))


@pytest.mark.parametrize(
    ("path", "name", "item", "count", "words"),
    [
        (COMPLETIONS, "prompt", 5, 8_000_000, "is 8192 tokens, but the prompt has 8000000."),
        (COMPLETIONS, "prompt", [5] * 2_000_000, 2, "is 8192 tokens, but the prompt has 2000000."),
        (COMPLETIONS, "prompt", "a", 1_000_000, "limit of 1024 (--max-request-sequences)"),
        (CHAT, "messages", HI[0], 500_000, "limit of 32768 (--max-messages)"),
        ("/tokenize", "messages", HI[0], 500_000, "limit of 32768 (--max-messages)"),
        (CHAT, "tools", TOOL, 100_000, "limit of 2048 (--max-tools)"),
        (COMPLETIONS, "stop_token_ids", 5, 1_000_000, "limit of 524288 (--max-json-values)"),
    ],
    ids=lambda it: str(it)[:20],
)
def test_a_huge_list_is_refused_before_any_item_is_validated(
    gateway, generator, monkeypatch, path, name, item, count, words
):
    monkeypatch.setattr(body_module, "_validated", never)
    error = error_of(post_compactly(gateway, path, {name: [item] * count}))
    assert (error["param"], words in error["message"]) == (name, True)
    assert generator.requests == []


def test_the_limits_on_lists_hold_in_a_small_body_and_are_exact(stack):
    with gateway_over(stack, max_messages=3, max_tools=1, max_json_values=20) as gateway:
        assert gateway.reply(CHAT, messages=HI * 3, max_tokens=1)
        for body, flag in [
            ({"messages": HI * 4}, "--max-messages"),
            ({"messages": HI, "tools": [TOOL] * 2}, "--max-tools"),
            ({"messages": HI, "metadata": [0] * 15}, "--max-json-values"),
        ]:
            assert flag in error_of(gateway.post(CHAT, body))["message"]


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize("unit", ["Hello world ", "a", "日本", " "])
def test_16_mb_of_text_is_refused_with_little_of_it_tokenized(
    gateway, generator, monkeypatch, path, unit
):
    tokenized, run = [], encoder._run
    monkeypatch.setattr(encoder, "_run", lambda by, it: tokenized.append(len(it)) or run(by, it))
    text = unit * (16_000_000 // len(json.dumps(unit)[1:-1]))
    body = {"prompt": text} if path == COMPLETIONS else {"messages": [HI[0] | {"content": text}]}
    error = error_of(gateway.post(path, body))
    assert (error["code"], error["param"]) == ("context_length_exceeded", next(iter(body)))
    assert sum(tokenized) < 100_000
    assert generator.requests == []


def test_a_text_that_just_fits_is_served_and_one_more_token_is_not(gateway):
    text = "assistant" * (MAX_MODEL_LEN - 1)  # One word, and each token the longest there is.
    assert (
        gateway.reply(COMPLETIONS, prompt=text + "a", max_tokens=0)["usage"]["total_tokens"] == 8192
    )
    error = error_of(gateway.post(COMPLETIONS, {"prompt": text + "aa", "max_tokens": 0}))
    assert error["message"].endswith("the prompt has 8193.")


def test_a_text_far_past_the_context_can_still_be_tokenized_and_read_back(gateway):
    text = "Hello world, é. " * 30_000
    tokens = gateway.reply("/tokenize", prompt=text)["tokens"]
    assert gateway.reply("/detokenize", tokens=tokens * 4)["prompt"] == text * 4


def test_tokenizing_stops_when_the_caller_leaves(gateway, monkeypatch):
    sections, left, run = [], threading.Event(), encoder._run
    jobs = []

    def held(tokenizer, text):
        sections.append(text)
        assert left.wait(60)
        return run(tokenizer, text)

    checkpoint = Job.checkpoint
    monkeypatch.setattr(Job, "checkpoint", lambda job: jobs.append(job) or checkpoint(job))
    monkeypatch.setattr(encoder, "_run", held)
    with gateway.socket_with("/tokenize", {"prompt": "Hello world " * 200_000}):
        wait_until(lambda: sections)
    wait_until(lambda: jobs[0].abandoned)
    left.set()
    wait_until(lambda: len(jobs) > 1)  # The checkpoint that ends it.
    assert sum(map(len, sections)) < 100_000


@pytest.mark.parametrize("body", [{"prompt": "é" * 20}, {"prompt": [5] * 30}, {"messages": HI}])
def test_a_body_at_a_small_limit_passes_between_the_services(tmp_path, body):
    path, asks = (
        (CHAT, {"top_logprobs": 20, "logprobs": True})
        if "messages" in body
        else (COMPLETIONS, {"logprobs": 20, "echo": True})
    )
    data = json.dumps(
        body | asks | {"max_tokens": 300, "ignore_eos": True}, ensure_ascii=False
    ).encode()
    with (
        scripted_stack(tmp_path, write_byte_level_tokenizer, max_body_bytes=len(data)) as stack,
        gateway_over(stack) as gateway,
    ):
        assert gateway.http.post(path, content=data).json()["usage"]["completion_tokens"] == 300


def random_json(rng, depth=0):
    kind = rng.randrange(5 if depth < 4 else 2)
    if kind == 0:
        return rng.choice([None, True, 0, -1.5e30, 10**25, 'a"\\],é\ud800', "", float("inf")])
    if kind == 1:
        return [rng.choice([0, 7, 123456, 2.0, -3]) for _ in range(rng.randrange(12))]
    items = [random_json(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if kind == 2 else {rng.choice(["prompt", "a", ""]): it for it in items}


def test_the_parser_for_large_bodies_agrees_with_the_standard_one(monkeypatch):
    monkeypatch.setattr(large_json, "_SLICE_LENGTH", 3)
    limits, rng = ListLimits({"a": "max_tools"}, "prompt", 100), random.Random(0)

    def outcome(parse, text, *options):
        try:
            return repr(parse(text, *options))
        except json.JSONDecodeError:
            return None

    for _ in range(5000):
        document = {name: random_json(rng) for name in rng.sample(["prompt", "a", "b"], 2)}
        text = json.dumps(document, indent=rng.choice([None, 1]))
        if rng.random() < 0.6:
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(["", ",", " ", "]", "0", "-", '"']) + text[at + 1 :]
        assert outcome(parse_large, text, Settings(), limits) == outcome(json.loads, text)
        # Commas in a string are no values, but only a count can tell.
        text, few = (
            text.replace("{", '{"c": "' + "," * 1000 + '",', 1),
            Settings(max_json_values=999),
        )
        assert outcome(parse_large, text, few, limits) == outcome(json.loads, text)


def test_too_many_values_are_refused_before_any_is_kept():
    data = json.dumps({"x": [{}] * 50_001}).encode()
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequestError, match="at least 50001 values"):
            parse_large(data, Settings(max_json_values=50_000), ListLimits())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50_000 * sys.getsizeof({}) / 3


def test_a_large_body_is_held_to_the_same_depth(gateway):
    for depth, status in ((63, 200), (64, 400)):
        nested = json.loads("[" * depth + "]" * depth)
        body = {"prompt": "Hi", "max_tokens": 1, "user": "x" * 2**17, "metadata": nested}
        assert gateway.post(COMPLETIONS, body).status_code == status


def test_ids_past_the_context_are_not_read_one_by_one(gateway, monkeypatch):
    monkeypatch.setattr(checks, "token_ids", never)
    error = error_of(gateway.post(COMPLETIONS, {"prompt": [[5], [5] * 9000]}))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")


@pytest.mark.parametrize("streamed", [False, True])
def test_128_samples_share_one_scoring_and_one_encoding_of_their_prompt(
    gateway, generator, monkeypatch, streamed
):
    encoded, encode = [], logprobs.completion_logprobs
    body = {"prompt": [5, 6] * 150, "echo": True, "logprobs": 3, "max_tokens": 1, "seed": 1}
    generator.says = byte_ids("a")
    (alone,) = essence(gateway.reply(COMPLETIONS, **body))[-1]
    generator.requests.clear()
    monkeypatch.setattr(
        logprobs,
        "completion_logprobs",
        lambda it, *rest: encoded.append(len(it)) or encode(it, *rest),
    )
    response = gateway.post(COMPLETIONS, body | {"n": 128} | (STREAM if streamed else {}))
    choices = (joined(response.text.split("\n")) if streamed else essence(response.json()))[-1]
    assert choices == [alone | {"index": index} for index in range(128)]
    assert sum(it.HasField("prompt_logprobs") for it in generator.requests) == 1
    assert sum(encoded) == 300 + 128


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": ["é 日本" * 9, "b"], "echo": True, "logprobs": 2}),
        (COMPLETIONS, {"prompt": [[5] * 20, [6] * 9], "logprobs": 0, "stop": "\0\0"}),
        (CHAT, {"messages": HI, "logprobs": True, "top_logprobs": 2}),
    ],
)
def test_a_reply_is_the_same_however_it_is_cut_into_pieces(gateway, monkeypatch, path, body):
    body = body | {"n": 3, "seed": 1, "max_tokens": 300, "ignore_eos": True, "prompt_logprobs": 1}
    body |= {"return_token_ids": True, "return_speculation": True}
    replies = []
    for size in (10**6, 7):
        monkeypatch.setattr(writing, "_LOGPROBS_A_PIECE", size)
        replies.append(gateway.reply(path, **body) | {"id": "", "created": 0})
    assert replies[0] == replies[1]
    whole = replies[0] if path == CHAT else replies[0]["choices"][2]
    assert len(whole["prompt_logprobs"]) == len(whole["prompt_token_ids"]) > 7
    assert joined(gateway.post(path, body | STREAM).text.split("\n")) == essence(replies[0])


def test_a_reply_is_limited_by_the_logprobs_that_it_holds(stack, generator):
    generator.says = byte_ids("a")
    scores = {"prompt": [5] * 10, "echo": True, "logprobs": 9, "max_tokens": 0}
    answers = {"prompt": [5], "logprobs": 9, "max_tokens": 11}
    with gateway_over(stack, max_reply_logprobs=100) as gateway:

        def refused(body):
            generator.requests.clear()
            message = error_of(gateway.post(COMPLETIONS, body))["message"]
            return "limit of 100 (--max-reply-logprobs)" in message, len(generator.requests)

        assert len(gateway.reply(COMPLETIONS, **scores, n=8)["choices"]) == 8
        assert refused(scores | {"prompt": [5] * 11}) == (True, 0)
        assert refused(answers | {"ignore_eos": True}) == (True, 0)
        assert refused(answers) == (True, 1)  # It might have ended sooner.
        assert gateway.choice(**answers, stop="aaa")["finish_reason"] == "stop"
        assert gateway.chunks(COMPLETIONS, **answers)
        assert gateway.choice(prompt=[5], max_tokens=200)
