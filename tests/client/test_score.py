"""Which tokens belong to a continuation."""

import math

import pytest

from lockstep import Client
from lockstep.errors import InvalidRequestError
from tests.support.scripted_stack import scripted_stack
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


@pytest.mark.parametrize(("context", "continuation"), [("", "ab"), ("Hel", "lo"), ("", "")])
def test_a_first_token_cannot_be_scored(client, context, continuation):
    with pytest.raises(InvalidRequestError) as refusal:
        client.score(context, continuation)
    assert refusal.value.param == "context"


def test_a_bos_stands_in_for_an_empty_context(tmp_path):
    with (
        scripted_stack(tmp_path, write_sentencepiece_tokenizer) as stack,
        Client(**stack.addresses) as client,
    ):
        assert [token.text for token in client.score("", "the world").tokens] == ["the", " world"]
