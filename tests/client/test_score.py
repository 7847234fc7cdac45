"""Which tokens belong to a continuation."""

import math

import pytest

from lockstep import Client
from lockstep.errors import InvalidRequestError
from tests.support.scripted_stack import byte_ids, scripted_stack
from tests.support.tokenizers import write_sentencepiece_tokenizer


@pytest.mark.parametrize(
    ("context", "continuation", "tokens"),
    [
        ("Hello", " world", [b" world"]),
        ("Hello wor", "ld", [b" world"]),
        ("Hello wor", "ld!", [b" world", b"!"]),
        ("Hello ", "world", [b" world"]),
        ("Hello", "", []),
        ("ü", "!", [b"!"]),
        ("a", "ü", [b"\xc3", b"\xbc"]),
        # The first token holds the context's space and the first byte of the continuation.
        ("a ", "ü", [b" \xc3", b"\xbc"]),
    ],
)
def test_a_token_across_the_boundary_belongs_to_the_continuation(
    client, context, continuation, tokens
):
    assert [token.data for token in client.score(context, continuation).tokens] == tokens


def test_the_score_is_the_sum_of_its_tokens(client):
    greedy, other = client.score("xa", "bc", logprobs=2), client.score("xa", "bd")
    assert (greedy.is_greedy, other.is_greedy) == (True, False)
    assert [token.rank for token in other.tokens] == [1, 2]
    assert math.isclose(other.logprob, -3 / 7, rel_tol=1e-6)
    assert [it.text for it in greedy.tokens[0].alternatives] == ["b", "c"]


@pytest.mark.parametrize(
    ("context", "continuation", "tokens"),
    [
        ("", "ab", [(b"a", 0), (b"b", 1)]),
        ("Hel", "lo world", [(b"Hello", 0), (b" world", 5)]),
        ("", "ü", [(b"\xc3", 0), (b"\xbc", 0)]),
        ("", "<|im_start|>a", [(b"<|im_start|>", 0), (b"a", 12)]),
        ("", "", []),
    ],
)
def test_the_end_token_comes_before_a_first_token(client, generator, context, continuation, tokens):
    score = client.score(context, continuation)
    assert [(token.data, token.offset) for token in score.tokens] == tokens
    assert generator.requests[-1].prompt_ids == [2, *(token.id for token in score.tokens)]
    assert all(token.rank for token in score.tokens)


@pytest.mark.parametrize(("kept", "sent"), [(3, "zab"), (4, "yzab"), (99, "xyzab"), (-1, "xyzab")])
def test_truncation_shortens_the_context(client, generator, kept, sent):
    score = client.score("xyz", "ab", truncate_prompt_tokens=kept)
    assert generator.requests[-1].prompt_ids == byte_ids(sent)
    assert score == client.score("xyz", "ab")  # The scripted model looks one token back.


@pytest.mark.parametrize("context", ["", "xyz"])
@pytest.mark.parametrize("kept", [1, 2])
def test_truncation_never_shortens_the_continuation(client, context, kept):
    with pytest.raises(InvalidRequestError) as refusal:
        client.score(context, "ab", truncate_prompt_tokens=kept)
    assert refusal.value.param == "truncate_prompt_tokens"


def test_a_bos_stands_in_for_an_empty_context(tmp_path):
    with (
        scripted_stack(tmp_path, write_sentencepiece_tokenizer) as stack,
        Client(**stack.addresses) as client,
    ):
        assert [token.text for token in client.score("", "the world").tokens] == ["the", " world"]
