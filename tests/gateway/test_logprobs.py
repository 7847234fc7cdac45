"""Logprobs, offsets and text, as scoring and training code reads them."""

import json

import numpy as np
import pytest

from lockstep.v1 import generator_pb2 as pb
from tests.support.scripted import END_TOKEN, MAX_MODEL_LEN, only_the_best_is_possible
from tests.support.scripted_gateway import CHAT, COMPLETIONS, HI, gateway_over
from tests.support.scripted_stack import byte_ids, scripted_stack
from tests.support.tokenizers import write_byte_level_tokenizer

SENTENCEPIECE = pytest.mark.parametrize("served", ["sentencepiece"], indirect=True)


def of_rank(rank):
    return float(np.float32(-rank / 7))


@SENTENCEPIECE
def test_echo_tiles_the_prompt(gateway):
    """vLLM #5334: Llama 2's echo had tokens such as four newlines and a digit."""
    choice = gateway.choice(prompt="\n1. Carol has 20", echo=True, logprobs=1, max_tokens=0)
    assert choice["text"] == "\n1. Carol has 20"
    assert choice["logprobs"]["tokens"] == ["", "", "\n", "1", ".", " Carol", " has", " ", "2", "0"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 2, 3, 9, 13, 14, 15]


def test_each_token_is_scored_from_the_one_before(gateway, generator):
    """llama-cpp-python #1983: echoed logprobs were off by one position."""
    generator.says = byte_ids("h")
    assert gateway.choice(prompt="abd", echo=True, logprobs=1, max_tokens=1)["logprobs"] == {
        "tokens": ["a", "b", "d", "h"],
        "token_logprobs": [None, of_rank(1), of_rank(2), of_rank(4)],
        "top_logprobs": [
            None,
            {"b": of_rank(1)},
            {"c": of_rank(1), "d": of_rank(2)},
            {"e": of_rank(1), "h": of_rank(4)},
        ],
        "text_offset": [0, 1, 2, 3],
    }


def test_one_token_echoed_and_none_generated(gateway):
    """vLLM #6521."""
    body = {"prompt": "a", "echo": True, "logprobs": 1, "max_tokens": 0}
    reply, (chunk,) = gateway.reply(COMPLETIONS, **body), gateway.chunks(COMPLETIONS, **body)
    assert reply["choices"] == chunk["choices"]
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [None]
    assert reply["usage"]["completion_tokens"] == 0


def test_a_full_context_with_the_most_alternatives(gateway):
    """TGI #2075: such a reply passed gRPC's message limit."""
    choice = gateway.choice(prompt=[100] * MAX_MODEL_LEN, echo=True, logprobs=20, max_tokens=0)
    assert [len(row or ()) for row in choice["logprobs"]["top_logprobs"]] == [0] + [21] * 8191


@pytest.mark.parametrize("served", ["byte_level", "sentencepiece"], indirect=True)
def test_no_alternative_overwrites_another(gateway, generator):
    """vLLM #44319, SGLang #32290: alternatives after a newline, and inside an emoji."""
    # The last ids rank the tokenizer's spare ids and special tokens, which all have no text.
    generator.says = [*byte_ids("\n😀"), generator.vocab_size - 9, 5]
    scores = gateway.choice(prompt="a\n😀", echo=True, logprobs=20, max_tokens=7)["logprobs"]
    rows = list(
        zip(scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True)
    )
    for token, logprob, row in rows[1:]:
        assert row[token] == logprob
        assert sorted(row.values(), reverse=True)[:20] == [of_rank(it) for it in range(1, 21)]


def test_float32_values_survive_json(gateway, generator):
    bits = np.random.default_rng(3).integers(0x80000001, 0xFF800000, 400, dtype=np.uint32)
    values = bits.view(np.float32).tolist()
    generator.logprob_of_rank = lambda rank: values[rank]
    prompt = [0, 1, 3, 6, 10, 15, 21, 28, 36, 45, 55, 66, 78, 91]
    choice = gateway.choice(prompt=prompt, echo=True, logprobs=0, max_tokens=0)
    assert choice["logprobs"]["token_logprobs"] == [None, *values[1:14]]


def test_only_probability_zero_is_minus_9999(gateway, generator):
    generator.says = byte_ids("b")
    generator.logprob_of_rank = only_the_best_is_possible
    choice = gateway.choice(prompt="a", logprobs=2, max_tokens=1)
    assert choice["logprobs"]["top_logprobs"] == [{"b": 0.0, "c": -9999.0}]
    generator.logprob_of_rank = lambda rank: -9999.0 * rank
    (row,) = gateway.choice(prompt="a", logprobs=2, max_tokens=1)["logprobs"]["top_logprobs"]
    assert row["b"] != -9999.0
    assert (np.float32(row["b"]), row["c"]) == (-9999.0, -19998.0)


def test_what_lm_evaluation_harness_sums(gateway, generator):
    """It drops the last entry, so the end token must have one."""
    generator.says = [END_TOKEN]
    body = {"prompt": [byte_ids("xabc"), byte_ids("xabd")], "echo": True, "logprobs": 1}
    body |= {"max_tokens": 1, "temperature": 0, "seed": 1234, "stop": list("12345")}
    response = gateway.http.post(COMPLETIONS, json=body, headers={"Authorization": "Bearer"})
    results = []
    for choice in response.json()["choices"]:
        logprobs = choice["logprobs"]["token_logprobs"][2:-1]
        best = [max(row.values()) for row in choice["logprobs"]["top_logprobs"][2:-1]]
        results.append((sum(logprobs), logprobs == best))
    assert results == [(2 * of_rank(1), True), (of_rank(1) + of_rank(2), False)]


def test_what_trainers_read(gateway, generator):
    generator.says = [101, 104]
    asked = {"max_tokens": 2, "return_token_ids": True, "return_speculation": True}
    choice = gateway.choice(prompt=[100], logprobs=0, return_tokens_as_token_ids=True, **asked)
    assert (choice["prompt_token_ids"], choice["token_ids"]) == ([100], [101, 104])
    assert choice["drafted"] == [True, False]
    assert choice["logprobs"]["tokens"] == ["token_id:101", "token_id:104"]
    assert choice["logprobs"]["top_logprobs"][1] == {"token_id:104": of_rank(3)}
    chat = gateway.reply(CHAT, messages=HI, **asked)
    assert chat["prompt_token_ids"] == gateway.reply("/tokenize", messages=HI)["tokens"]
    assert chat["choices"][0]["token_ids"] == [101, 104]


@pytest.mark.parametrize("logprobs", [None, 0, 4])
def test_prompt_logprobs_put_the_actual_token_first(gateway, logprobs):
    choice = gateway.choice(
        prompt="acg", prompt_logprobs=2, max_tokens=0, echo=True, logprobs=logprobs
    )
    first, second, third = choice["prompt_logprobs"]
    assert (first, list(second), list(third)) == (None, ["102", "101"], ["106", "103", "104"])
    assert third["106"] == {"logprob": of_rank(4), "rank": 4, "decoded_token": "g"}
    assert third["104"] == {"logprob": of_rank(2), "rank": 2, "decoded_token": "e"}
    if logprobs is not None:
        assert len(choice["logprobs"]["top_logprobs"][1]) == max(logprobs, 1)


def test_a_request_overrides_the_default_logprobs_mode(stack, gateway, generator):
    gateway.choice(prompt="a")
    with gateway_over(stack, logprobs_mode="processed") as other:
        other.choice(prompt="a")
        other.choice(prompt="a", logprobs_mode="raw")
    raw, processed = pb.LOGPROBS_MODE_RAW, pb.LOGPROBS_MODE_PROCESSED
    assert [request.logprobs_mode for request in generator.requests] == [raw, processed, raw]


def test_offsets_count_the_prompts_code_points_without_echo(gateway, generator):
    generator.says = byte_ids("éa")
    choice = gateway.choice(prompt="😀😀", logprobs=0, max_tokens=3)
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("éa", [2, 2, 3])


@SENTENCEPIECE
def test_a_completion_keeps_its_first_space(gateway, generator):
    """TGI #1024."""
    generator.says = gateway.reply("/tokenize", prompt="the", add_special_tokens=False)["tokens"]
    assert gateway.choice(prompt="def f(n):\n", max_tokens=1)["text"] == " the"


@SENTENCEPIECE
def test_a_stray_byte_becomes_one_replacement_character(gateway, generator):
    """vLLM #17448."""
    generator.says = byte_ids(b"\xc3\xa9\x80ok")
    assert gateway.choice(prompt="Hi", max_tokens=5)["text"] == "é\ufffdok"


@SENTENCEPIECE
def test_a_chat_has_one_bos(gateway, generator):
    """vLLM #2012: the template wrote one and the tokenizer added another."""
    gateway.reply(CHAT, messages=HI, max_tokens=1)
    assert list(generator.requests[0].prompt_ids).count(1) == 1


def test_an_id_that_the_tokenizer_lacks_adds_no_text(stack, gateway, generator):
    """vLLM #340."""
    generator.says = [100, stack.tokenizer_size, 101]
    choice = gateway.choice(prompt=[stack.tokenizer_size], echo=True, logprobs=0, max_tokens=3)
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("ab", ["", "a", "", "b"])


def test_an_added_token_three_times_gains_no_spaces(gateway, generator):
    """vLLM #33457."""
    generator.says = [1]
    choice = gateway.choice(prompt="Hi", max_tokens=3, skip_special_tokens=False)
    assert choice["text"] == "<|im_start|>" * 3


def write_tidying_tokenizer(folder):
    """It normalizes to NFC, and its config asks for spaces to be cleaned up."""
    size = write_byte_level_tokenizer(folder)
    changes = {
        "tokenizer.json": {"normalizer": {"type": "NFC"}},
        "tokenizer_config.json": {"clean_up_tokenization_spaces": True},
    }
    for name, change in changes.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_bytes()) | change))
    return size


def test_a_tokenizer_that_tidies_changes_no_text(tmp_path):
    """tokenizers #1201: offsets after combining accents. transformers #35938: space clean-up."""
    with scripted_stack(tmp_path, write_tidying_tokenizer) as stack, gateway_over(stack) as gateway:
        accents = gateway.choice(prompt="e\u0301a", echo=True, logprobs=0, max_tokens=0)
        spaces = gateway.choice(prompt=byte_ids("a != b , 'c' ."), echo=True, max_tokens=0)
    assert (accents["text"], accents["logprobs"]["text_offset"]) == ("e\u0301a", [0, 0, 2])
    assert spaces["text"] == "a != b , 'c' ."
