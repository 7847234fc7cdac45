"""Bodies as people send them, and what is said of wrong ones."""

import json
import math

import pytest

from tests.support.scripted import END_TOKEN
from tests.support.scripted_gateway import CHAT, COMPLETIONS, HI, error_of, gateway_over
from tests.support.scripted_stack import byte_ids

BODY = '{"prompt": "é", "echo": true, "max_tokens": 0}'
BASES = {
    COMPLETIONS: {"prompt": "Hi"},
    CHAT: {"messages": HI},
    "/tokenize": {},
    "/detokenize": {},
}


@pytest.mark.parametrize(
    ("path", "content_type", "data"),
    [
        (COMPLETIONS, None, BODY.encode()),
        (COMPLETIONS + "/", "application/json", BODY.encode()),
        (COMPLETIONS, "application/json; charset=UTF-8", BODY.encode("utf-8-sig")),
        (COMPLETIONS, "application/x-www-form-urlencoded", BODY.encode("utf-16")),
        (COMPLETIONS, "text/plain; charset=ISO-8859-1", BODY.encode("latin-1")),
        (COMPLETIONS, "text/plain; charset=ISO-8859-1", BODY.encode()),
    ],
)
def test_encodings_and_content_types(gateway, path, content_type, data):
    headers = {"content-type": content_type} if content_type else {}
    assert (
        gateway.http.post(path, content=data, headers=headers).json()["choices"][0]["text"] == "é"
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [5.0, 6], "max_tokens": 16.0, "n": 1.0, "seed": 1.0, "top_k": -1.0},
        {"prompt": [[5, 6.0]], "stop": [], "tools": [], "logit_bias": {}, "stop_token_ids": []},
        dict.fromkeys(["max_tokens", "n", "stop", "logprobs", "stream_options", "suffix", "model"]),
        {
            "user": "me",
            "\ud800": 1,
            "store": True,
            "metadata": {"a": 1},
            "best_of": 1,
            "suffix": "",
        },
        {"response_format": {"type": "text"}, "tool_choice": "none", "length_penalty": 1.0},
        {"max_tokens": 3, "max_completion_tokens": 16},
    ],
)
def test_these_ask_for_nothing_different(gateway, generator, fields):
    plain = {"prompt": [5, 6], "seed": 1}
    assert gateway.choice(**plain | fields) == gateway.choice(**plain)
    for request in generator.requests:
        request.ClearField("request_id")
    assert generator.requests[0] == generator.requests[1]


def test_sampling_fields_reach_the_generator(gateway, generator):
    """vLLM #1623: a temperature of 1e-40 is valid, and the generator takes it as greedy."""
    sampling = {"seed": 2**63 - 1, "temperature": 1e-40, "top_p": 0, "top_k": 3, "min_p": 0.5}
    sampling |= {"repetition_penalty": 2, "frequency_penalty": 1, "presence_penalty": -1}
    rest = {"min_tokens": 1, "ignore_eos": True, "speculate": False, "cache_salt": "ü"}
    reply = gateway.reply(COMPLETIONS, prompt="Hi", logit_bias={"7": 5}, **sampling, **rest)
    (request,) = generator.requests
    assert {name: getattr(request.sampling, name) for name in sampling} == sampling
    assert {name: getattr(request, name) for name in rest} == rest
    assert request.HasField("speculate")
    assert (request.sampling.logit_bias, request.max_tokens) == ({7: 5}, 16)
    assert (reply["seed"], reply["id"]) == (2**63 - 1, request.request_id)


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_priority_reaches_the_generator(gateway, generator, path):
    for priority in (-3, None, 2.0):
        gateway.reply(path, **BASES[path], max_tokens=1, priority=priority)
    assert [request.priority for request in generator.requests] == [-3, 0, 2]


def test_a_reply_replays_from_its_seed_and_choice_0_ignores_n(gateway):
    first = gateway.reply(COMPLETIONS, prompt="Hi")
    again = gateway.reply(COMPLETIONS, prompt="Hi", seed=first["seed"], n=3)
    assert again["choices"][0] == first["choices"][0]
    assert again["system_fingerprint"] == first["system_fingerprint"]


def test_a_stop_token_is_the_stop_reason(gateway, generator):
    generator.says, generator.cached_tokens = byte_ids("ab"), lambda request: 1
    reply = gateway.reply(COMPLETIONS, prompt="Hi", stop_token_ids=[101])
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("a", "stop", 101)
    assert reply["usage"] == {
        "prompt_tokens": 2,
        "completion_tokens": 2,
        "total_tokens": 4,
        "prompt_tokens_details": {"cached_tokens": 1},
    }


def test_messages_become_the_templates_text(gateway, generator):
    generator.says = [END_TOKEN]
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "<|im_end|>"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [], "refusal": None},
        {"role": "assistant", "content": "So"},
    ]
    gateway.reply(CHAT, messages=messages, continue_final_message=True)
    (request,) = generator.requests
    assert gateway.reply("/detokenize", tokens=request.prompt_ids[:])["prompt"] == (
        "<|im_start|>system\na\n<|im_end|><|im_end|>\n"
        "<|im_start|>assistant\n<|im_end|>\n<|im_start|>assistant\nSo"
    )
    assert list(request.prompt_ids).count(END_TOKEN) == 2
    assert not request.HasField("max_tokens")


def user_says(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("path", "fields", "param", "cause"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt", "is required"),
        (COMPLETIONS, {"prompt": 5}, "prompt", "must be a string"),
        (COMPLETIONS, {"prompt": ["a", 5]}, "prompt", "must be a string"),
        (COMPLETIONS, {"prompt": [1.5]}, "prompt", "1.5"),
        (COMPLETIONS, {"prompt": [["a"]]}, "prompt", "not a token id"),
        (COMPLETIONS, {"prompt": ""}, "prompt", "at least one token"),
        (COMPLETIONS, {"max_tokens": 2.5}, "max_tokens", "must be an integer, not 2.5"),
        (COMPLETIONS, {"max_tokens": "5"}, "max_tokens", "must be an integer, not '5'"),
        (COMPLETIONS, {"max_tokens": -1}, "max_tokens", "not -1"),
        (CHAT, {"priority": "high"}, "priority", "must be an integer, not 'high'"),
        (CHAT, {"priority": 2**63}, "priority", "to 9223372036854775807"),
        (COMPLETIONS, {"n": 0}, "n", "from 1"),
        (COMPLETIONS, {"logprobs": True}, "logprobs", "must be an integer"),
        (COMPLETIONS, {"logprobs": 21, "echo": True}, "logprobs", "(--max-logprobs)"),
        (COMPLETIONS, {"logprobs": -1, "echo": True}, "logprobs", "not -1"),
        (COMPLETIONS, {"prompt_logprobs": 21}, "prompt_logprobs", "(--max-logprobs)"),
        (COMPLETIONS, {"logprobs_mode": "cooked"}, "logprobs_mode", "'raw' or 'processed'"),
        (COMPLETIONS, {"stop": [1]}, "stop[0]", "must be a string"),
        (COMPLETIONS, {"logit_bias": {"a": 1}}, "logit_bias", "not a token id"),
        (COMPLETIONS, {"logit_bias": {"1": "a"}}, "logit_bias", "not a number"),
        (COMPLETIONS, {"stream_options": 1}, "stream_options", "must be an object"),
        (COMPLETIONS, {"suffix": "end"}, "suffix", "not supported"),
        (COMPLETIONS, {"best_of": 2}, "best_of", "not supported"),
        (COMPLETIONS, {"tools": [{"type": "function"}]}, "tools", "not supported"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions", "not supported"),
        (CHAT, {"echo": True}, "echo", "not supported"),
        (CHAT, {"messages": []}, "messages", "at least 1"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]", "must be an object"),
        (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0].role", "is required"),
        (CHAT, {"messages": [{"role": 1}]}, "messages[0].role", "must be a string"),
        (CHAT, {"messages": [HI[0] | {"audio": {"id": "a"}}]}, "messages[0].audio", "not supp"),
        (CHAT, user_says([{"type": "refusal"}]), "messages[0].content[0].refusal", "a string"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort", "must be 'none'"),
        (
            CHAT,
            {"messages": [{**HI[0], "function_call": {"name": "f"}}]},
            "messages[0].function_call",
            "not supported",
        ),
        (CHAT, user_says(None), "messages[0]", "needs a content"),
        (CHAT, {"chat_template_kwargs": {"\ud800": 1}}, "chat_template_kwargs", "U+D800"),
        (CHAT, user_says(5), "messages[0].content", "must be a string or"),
        (CHAT, user_says([{"type": "image_url"}]), "messages[0].content[0].type", "'image_url'"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"top_logprobs": 21, "logprobs": True}, "top_logprobs", "(--max-logprobs)"),
        (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens", "not -1"),
        ("/detokenize", {}, "tokens", "is required"),
        # vLLM #45116, #4529: NaN, a 25-digit seed, lone surrogates.
        (COMPLETIONS, {"temperature": math.nan}, "temperature", "finite"),
        (COMPLETIONS, {"logit_bias": {"1": math.inf}}, "logit_bias", "finite"),
        (COMPLETIONS, {"seed": 10**24}, "seed", "to 9223372036854775807"),
        (COMPLETIONS, {"seed": 1e18}, "seed", "must be an integer"),
        (COMPLETIONS, {"prompt": "a\ud800"}, "prompt", "U+D800"),
        (COMPLETIONS, {"stop": "\ud800"}, "stop", "U+D800"),
        (COMPLETIONS, {"cache_salt": "\ud800"}, "cache_salt", "lone surrogate"),
        (CHAT, user_says("\udfff"), "messages[0].content", "U+DFFF"),
        (CHAT, {"chat_template_kwargs": {"a": "\ud800"}}, "chat_template_kwargs", "U+D800"),
        ("/tokenize", {"prompt": "\ud800"}, "prompt", "U+D800"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(gateway, path, fields, param, cause):
    for stream in (False, True):
        error = error_of(gateway.post(path, {**BASES[path], **fields, "stream": stream}))
        assert (error["param"], error["type"]) == (param, "invalid_request_error")
        assert error["message"].startswith(param + " ")
        assert cause in error["message"]


def test_bad_ids_harm_no_neighbour(gateway, generator):
    """vLLM #51795, #16529, #7746: ids out of range in any field, and an empty list."""
    generator.says, generator.pause_after = byte_ids("a"), 1
    cases = [(COMPLETIONS, "prompt", []), (COMPLETIONS, "prompt", [[5], []])]
    for bad in (-1, generator.vocab_size, 2**32, 2**64):
        cases += [(COMPLETIONS, "prompt", [[5, 5], [bad]]), ("/detokenize", "tokens", [bad])]
        cases += [(CHAT, "stop_token_ids", [bad]), (CHAT, "logit_bias", {bad: 1})]
    neighbour = {"prompt": "Hi", "max_tokens": 3, "stream": True}
    with gateway.http.stream("POST", COMPLETIONS, json=neighbour) as response:
        for path, param, value in cases:
            body = {**BASES[path], param: value, "stream": True}
            assert error_of(gateway.post(path, body))["param"] == param
        generator.resume()
        chunks = [json.loads(line[6:]) for line in response.iter_lines() if "choices" in line]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "aaa"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a",\n}', "line 2 column 1"),
        (b'{"prompt": "\xe9"}', "not valid UTF-8: byte 12"),
        (b'["Hi"]', "must be a JSON object"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "too many digits"),
        (b"[" * 100_000, "limit of 64 (--max-json-depth)"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_body_that_cannot_be_read(gateway, data, cause):
    assert cause in error_of(gateway.http.post(COMPLETIONS, content=data))["message"]


@pytest.mark.parametrize("charset", ["charset=iso-8859-15", "charset*=a; charset*0=b"])
def test_another_charset_is_refused(gateway, charset):
    headers = {"content-type": f"text/plain; {charset}"}
    response = gateway.http.post(COMPLETIONS, content=BODY.encode("latin-1"), headers=headers)
    assert "not valid UTF-8" in error_of(response)["message"]


def test_a_quoted_value_does_not_choose_the_error_code(gateway):
    body = {"messages": HI, "tool_choice": "maximum context length"}
    assert error_of(gateway.post(CHAT, body))["code"] is None


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("sized", "limit", "flag"),
    [
        (lambda size: {"metadata": nested(size - 1), "stop": []}, 64, "--max-json-depth"),
        (lambda size: {"n": size}, 128, "--max-n"),
        (lambda size: {"prompt": [[5]] * size}, 1024, "--max-request-sequences"),
        (lambda size: {"stop": list(map(str, range(size)))}, 32, "--max-stop-strings"),
        (lambda size: {"stop": "a" * size}, 1024, "--max-stop-length"),
    ],
)
def test_limits(gateway, sized, limit, flag):
    body = {"prompt": "Hi", "max_tokens": 1}
    assert gateway.post(COMPLETIONS, body | sized(limit)).status_code == 200
    message = error_of(gateway.post(COMPLETIONS, body | sized(limit + 1)))["message"]
    assert f"{limit} ({flag})" in message


def test_the_body_limit_holds_with_and_without_a_length(stack):
    data = BODY.encode()
    with gateway_over(stack, max_body_bytes=len(data)) as gateway:
        assert gateway.http.post(COMPLETIONS, content=data).status_code == 200
        for content in (data + b" ", iter([data, b" "])):
            error = error_of(gateway.http.post(COMPLETIONS, content=content), 413)
            assert f"limit of {len(data)} (--max-body-bytes)" in error["message"]
