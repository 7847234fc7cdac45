"""What the client makes of a prediction, and of a prompt that is to be truncated."""

import numpy as np
import pytest

from lockstep import Chat
from lockstep.errors import InvalidRequestError
from tests.support.scripted import MAX_MODEL_LEN
from tests.support.scripted_stack import byte_ids

TEXT = "zqxjz"  # The test tokenizer merges none of these.
PARTS = [{"type": "text", "text": "zq"}, {"type": "text", "text": "xjz"}]


@pytest.mark.parametrize(
    "prediction",
    [
        TEXT,
        byte_ids(TEXT),
        np.array(byte_ids(TEXT)),
        *({"type": "content", "content": it} for it in (TEXT, PARTS, byte_ids(TEXT))),
    ],
)
def test_each_form_of_a_prediction_is_sent_as_ids_and_counted(client, generator, prediction):
    generator.says = byte_ids("zqqjz")
    usage = client.generate("Hi", n=2, max_tokens=4, prediction=prediction).usage
    assert [it.prediction_ids for it in generator.requests] == [byte_ids(TEXT)] * 2
    assert (usage.accepted_prediction_tokens, usage.rejected_prediction_tokens) == (6, 4)


def test_each_choice_may_have_a_prediction_of_its_own(client, generator):
    client.generate([[5], [6]], n=2, max_tokens=1, prediction=[[1], [], [3, 3], [4]])
    sent = {(it.prompt_ids[0], it.sample_index): it.prediction_ids for it in generator.requests}
    assert sent == {(5, 0): [1], (5, 1): [], (6, 0): [3, 3], (6, 1): [4]}


def test_predicted_tokens_past_a_stop_string_are_not_counted(client, generator):
    generator.says = byte_ids(TEXT)
    usage = client.generate("Hi", max_tokens=5, stop="q", prediction=TEXT).usage
    assert (usage.accepted_prediction_tokens, usage.rejected_prediction_tokens) == (2, 3)


@pytest.mark.parametrize("prediction", ["z" * 10**6, [5] * 10**5], ids=["text", "ids"])
def test_a_prediction_longer_than_the_context_is_cut(client, generator, prediction):
    client.generate("Hi", max_tokens=1, prediction=prediction)
    assert len(generator.requests[0].prediction_ids) == MAX_MODEL_LEN


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"prediction": 5}, "prediction"),
        ({"prediction": [-1]}, "prediction"),
        ({"prediction": [[1], [2]]}, "prediction"),
        ({"prediction": "\ud800"}, "prediction"),
        ({"prediction": {"type": "other", "content": "a"}}, "prediction.type"),
        ({"prediction": {"type": "content"}}, "prediction.content"),
        ({"prediction": {"content": [{"type": "image_url"}]}}, "prediction.content[0].text"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": -2}, "truncate_prompt_tokens"),
    ],
)
def test_a_bad_value_is_refused_by_name(client, options, param):
    with pytest.raises(InvalidRequestError) as refusal:
        client.generate("Hi", **options)
    assert refusal.value.param == param


@pytest.mark.parametrize("prompt", [TEXT * 4000, byte_ids(TEXT * 4000)], ids=["text", "ids"])
def test_a_truncated_prompt_answers_as_its_last_ids_do(client, prompt):
    options = {"seed": 1, "max_tokens": 3, "echo": True, "prompt_logprobs": 1}
    cut = client.generate(prompt, truncate_prompt_tokens=3, **options)
    assert cut == client.generate(byte_ids("xjz"), **options)
    assert cut.choices[0].prompt_text == "xjz"


def test_minus_one_leaves_room_for_the_answer_and_a_short_prompt_is_whole(client):
    long, short = Chat([{"role": "user", "content": TEXT * 4000}]), "Hi"
    cut, whole = client.generate([long, short], truncate_prompt_tokens=-1, max_tokens=7).choices
    assert cut.prompt_ids == client.encode(long).ids[7 - MAX_MODEL_LEN :]
    assert whole.prompt_ids == client.encode(short).ids
