"""What a reply says when it is an adapter's, or when the weights change before or under it."""

import pytest

from tests.support.scripted_gateway import CHAT, COMPLETIONS, HI, error_of
from tests.support.scripted_stack import byte_ids

ASK = {"prompt": "Hi", "seed": 1, "max_tokens": 5, "return_token_ids": True}


def fingerprint(gateway, **fields):
    return gateway.reply(COMPLETIONS, **ASK | {"max_tokens": 0} | fields)["system_fingerprint"]


def test_the_model_field_names_an_adapter_with_a_fingerprint_of_its_own(gateway, generator):
    base = fingerprint(gateway)
    generator.adapters = {"terse": "adapter-1"}
    reply = gateway.reply(CHAT, model="terse", messages=HI, max_tokens=1)
    assert (reply["model"], generator.requests[-1].adapter) == ("terse", "terse")
    assert fingerprint(gateway, model="scripted") == base != reply["system_fingerprint"]
    assert [it["id"] for it in gateway.http.get("/v1/models").json()["data"]] == [
        "scripted",
        "terse",
    ]
    assert "'terse'" in error_of(gateway.post(COMPLETIONS, ASK | {"model": "b"}), 404)["message"]


def test_an_update_while_a_request_opens_begins_all_its_choices_anew(gateway, generator):
    def update_at_the_third(_):
        if len(generator.requests) == 3:
            generator.fingerprint = "weights-2"

    generator.refusal = update_at_the_third
    reply = gateway.reply(COMPLETIONS, **ASK, n=3)
    renewed = [it for it in generator.requests if it.resume.fingerprint == "weights-2"]
    assert sorted(it.sample_index for it in renewed) == [0, 1, 2]
    assert reply["system_fingerprint"] == fingerprint(gateway)
    assert [len(it["token_ids"]) for it in reply["choices"]] == [5] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_choice_says_from_which_token_new_weights_hold(gateway, generator, stream):
    first = fingerprint(gateway)
    generator.says, generator.updates_after = byte_ids("a"), {2: "weights-2"}
    parts = gateway.chunks(COMPLETIONS, **ASK) if stream else [gateway.reply(COMPLETIONS, **ASK)]
    changes = [it for part in parts for it in part["choices"][0]["fingerprints"] or []]
    assert changes == [{"first_token": 2, "system_fingerprint": fingerprint(gateway)}]
    assert {part["system_fingerprint"] for part in parts} == {first}


def test_an_aborted_choice_keeps_its_tokens_and_the_text_that_was_held_back(gateway, generator):
    generator.says, generator.aborts_after = byte_ids("a"), 2
    choice = gateway.choice(**ASK, stop="aaa")
    assert (choice["text"], choice["finish_reason"]) == ("aa", "abort")
