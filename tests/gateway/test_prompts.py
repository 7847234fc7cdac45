"""The fields that shorten a prompt, score it at a temperature, or predict its answer."""

import pytest

from lockstep import Client
from lockstep.errors import InvalidRequestError
from tests.support.scripted_gateway import CHAT, COMPLETIONS, HI, error_of
from tests.support.scripted_stack import byte_ids


def test_usage_counts_a_predictions_tokens(gateway, generator):
    generator.says = byte_ids("zq")
    prediction = {"type": "content", "content": "zqx"}
    usage = gateway.reply(CHAT, messages=HI, max_tokens=4, prediction=prediction)["usage"]
    counts = {"accepted_prediction_tokens": 2, "rejected_prediction_tokens": 1}
    assert usage["completion_tokens_details"] == counts


def test_a_large_body_of_ids_past_the_context_may_be_truncated(gateway, generator):
    body = {"prompt": [5] * 500_000 + [6], "max_tokens": 1}
    assert error_of(gateway.post(COMPLETIONS, body))["param"] == "prompt"
    assert (
        gateway.reply(COMPLETIONS, **body, truncate_prompt_tokens=2)["usage"]["prompt_tokens"] == 2
    )
    assert generator.requests[-1].prompt_ids == [5, 6]


def test_the_scoring_temperature_reaches_the_generator(gateway, generator):
    gateway.choice(prompt="Hi", max_tokens=0, prompt_logprobs=0, prompt_logprobs_temperature=0.7)
    assert generator.requests[0].prompt_logprobs_temperature == 0.7


def test_a_generator_that_would_ignore_the_scoring_temperature_is_not_asked(stack, generator):
    generator.weights = None
    with Client(**stack.addresses) as client:
        client.score("Hi", "!", prompt_logprobs_temperature=1)
        with pytest.raises(InvalidRequestError, match="release that has no prompt_logprobs_temp"):
            client.score("Hi", "!", prompt_logprobs_temperature=0.7)
    assert len(generator.requests) == 1
