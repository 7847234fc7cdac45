"""Perplexity past the context, and scores with no context, against transformers."""

import math
import random

import pytest
import torch

from benchmarks.windows import reference_perplexity
from lockstep.errors import InvalidRequestError
from tests.support.reference import reference
from tests.support.tokenizers import WORDS

TEXT = "".join(random.Random(0).choices([*WORDS, "é", "日本", "x", "."], k=700))


@pytest.mark.parametrize(("window", "stride"), [(None, None), (100, 37), (64, 64)])
def test_perplexity_is_within_a_thousandth_of_transformers(llm, model, window, stride):
    found, ids = llm.perplexity(TEXT, window=window, stride=stride), llm.encode(TEXT).ids
    assert len(ids) > 2 * llm.info().max_model_len
    assert (found.window, found.stride) == (window or 256, stride or 128)
    expected, count = reference_perplexity(reference(model), ids, found.window, found.stride)
    assert (found.perplexity, found.token_count) == (pytest.approx(expected, rel=1e-3), count)


@pytest.mark.parametrize("length", [2, 4, 5, 6, 8, 9])
@pytest.mark.parametrize("stride", [1, 2, 3, 4])
def test_each_token_is_scored_once_by_the_first_window_that_holds_it(llm, length, stride):
    text, logprobs = "xyzwvutsr"[:length], []  # A token for each byte.
    for at in range(1, length):
        start = next(it for it in range(0, length, stride) if at < it + 4)
        if start < at:
            logprobs.append(llm.score(text[start:at], text[at]).logprob)
    found = llm.perplexity(text, window=4, stride=stride)
    assert (found.token_count, found.byte_count) == (len(logprobs), len(logprobs))
    assert found.logprob == pytest.approx(math.fsum(logprobs), rel=1e-14)


def test_bits_per_byte_counts_the_scored_tokens_bytes(llm):
    found, score = llm.perplexity("Hello 日本 world"), llm.score("Hello", " 日本 world")
    assert (found.logprob, found.byte_count) == (score.logprob, 13)
    assert found.bits_per_byte == -score.logprob / math.log(2) / 13
    assert found.system_fingerprint == score.system_fingerprint


@pytest.mark.parametrize(
    ("text", "options", "param"),
    [
        ("", {}, "text"),
        ("Hello", {}, "text"),
        (b"ab", {}, "text"),
        ("a\ud800", {}, "text"),
        ("ab", {"window": 1}, "window"),
        ("ab", {"window": 257}, "window"),
        ("ab", {"stride": 0}, "stride"),
        ("ab", {"window": 8, "stride": 9}, "stride"),
        ("ab", {"adapter": "none"}, "adapter"),
    ],
)
def test_a_refusal_names_its_cause(llm, text, options, param):
    with pytest.raises(InvalidRequestError, match=param) as refusal:
        llm.perplexity(text, **options)
    assert refusal.value.param == param


def test_options_that_do_not_bear_on_scoring_are_refused(llm):
    with pytest.raises(TypeError, match="no scoring option 'temperature'"):
        llm.perplexity("ab", temperature=0.5)


def test_an_empty_context_is_the_end_token_where_there_is_no_bos(llm, model):
    score, ids = llm.score("", "Hello world"), [2, *llm.encode("Hello world").ids]
    rows = reference(model)(torch.tensor([ids])).logits[0].log_softmax(-1)
    assert [it.logprob for it in score.tokens] == pytest.approx(rows[[0, 1], ids[1:]], abs=0.01)
