"""Refusals, cancellation, and services that stop or change."""

import asyncio
import math
import time

import pytest

from lockstep import AsyncClient, Chat, Client
from lockstep.client._replicas import replica
from lockstep.errors import (
    InvalidRequestError,
    LockstepError,
    MismatchError,
    OverloadedError,
    UnavailableError,
)
from tests.support.scripted_stack import byte_ids, scripted_stack
from tests.support.tokenizers import write_byte_level_tokenizer


@pytest.fixture
def own_stack(tmp_path):
    with scripted_stack(tmp_path, write_byte_level_tokenizer) as stack:
        yield stack


@pytest.mark.parametrize(
    ("prompt", "options", "param"),
    [
        ([1, -1], {}, "prompt"),
        ([1, 2**32], {}, "prompt"),
        ([1, True], {}, "prompt"),
        ([], {}, "prompt"),
        ("", {}, "prompt"),
        (b"Hi", {}, "prompt"),
        ("a\ud800", {}, "prompt"),
        ([{"role": "user", "content": "Hi"}], {}, "prompt"),
        (Chat([{"role": "user", "content": "\udc00"}]), {}, "messages[0].content"),
        (Chat([{"content": "Hi"}]), {}, "messages[0].role"),
        (Chat([], chat_template_kwargs={"a": {1}}), {}, "chat_template_kwargs"),
        ("Hi", {"seed": 10**24}, "seed"),
        ("Hi", {"n": 0}, "n"),
        ("Hi", {"temperature": math.nan}, "temperature"),
        ("Hi", {"temperature": 10**400}, "temperature"),
        ("Hi", {"logit_bias": {-1: 1}}, "logit_bias"),
        ("Hi", {"stop": "\ud800"}, "stop"),
    ],
)
def test_what_no_message_can_hold_is_refused_unsent(client, generator, prompt, options, param):
    with pytest.raises(InvalidRequestError) as refusal:
        client.generate(prompt, **options)
    assert refusal.value.param == param
    assert refusal.value.message.startswith(param)
    assert generator.requests == []


def test_a_service_refusal_names_the_callers_field(client):
    with pytest.raises(InvalidRequestError, match=r"^prompt holds the unknown id 9999") as refusal:
        client.generate([9999])
    assert refusal.value.param == "prompt"


def test_an_oversized_request_is_sent_once(client, generator):
    with pytest.raises(InvalidRequestError, match="maximum context length"):
        client.generate([[5], [5] * 8000], n=16, max_tokens=200)
    assert [len(request.prompt_ids) for request in generator.requests] == [8000]


def test_one_refused_sequence_cancels_the_others(client, generator):
    generator.pause_after = 0
    generator.refusal = lambda request: request.sample_index == 3 and OverloadedError("Full.")
    with pytest.raises(OverloadedError), client.stream("Hi", n=4):
        pass
    generator.wait_until(running=0, cancelled=3)


def test_a_refused_stop_string_cancels_the_sequence(client, generator):
    generator.pause_after = 0
    with pytest.raises(InvalidRequestError, match="--max-stop-strings"):
        client.generate("Hi", stop=list(map(str, range(33))))
    generator.wait_until(running=0, cancelled=1)


def test_a_stop_string_cancels_its_sequence_while_the_stream_is_open(client, generator):
    generator.says, generator.pause_after = byte_ids("ab."), 3
    with client.stream("Hi", stop=".") as stream:
        assert "".join(part.text for part in stream) == "ab"
        generator.wait_until(running=0, cancelled=1)


def test_leaving_a_stream_cancels_it(client, generator):
    generator.says, generator.pause_after = byte_ids("a"), 1
    with client.stream("Hi", n=2) as stream:
        next(stream)
    generator.wait_until(running=0, cancelled=2)


def test_cancelling_a_task_cancels_its_sequences(stack, generator):
    generator.pause_after = 0

    async def give_up():
        async with AsyncClient(**stack.addresses) as client:
            task = asyncio.create_task(client.generate("Hi", n=3))
            await asyncio.to_thread(generator.wait_until, running=3)
            task.cancel()
            await asyncio.to_thread(generator.wait_until, running=0, cancelled=3)
            return task.cancelled()

    assert asyncio.run(give_up())


def test_closing_the_client_fails_its_requests(client, generator):
    generator.pause_after = 0
    running = client.stream("Hi").__enter__()
    client.close()
    generator.wait_until(running=0, cancelled=1)
    for use in (lambda: next(running), client.info):
        with pytest.raises(UnavailableError, match="shutting down"):
            use()


def test_a_failure_follows_the_tokens_before_it(client, generator):
    generator.says, generator.pause_after = byte_ids("a"), 2
    generator.failure = LockstepError("The engine failed.")
    with client.stream("Hi") as stream:
        client.info()  # gRPC may drop messages that are still unread when an error follows them.
        generator.resume()
        texts = []
        with pytest.raises(LockstepError, match="The engine failed"):
            texts.extend(part.text for part in stream)
    assert "".join(texts) == "aa"


@pytest.mark.parametrize("service", ["tokenizer", "generator"])
def test_a_service_that_stops_mid_stream_is_unavailable(own_stack, service):
    generator = own_stack.generator
    generator.says, generator.pause_after = byte_ids("a"), 1
    with Client(**own_stack.addresses, resume_seconds=0) as client, client.stream("Hi") as stream:
        next(stream)
        own_stack.stop(service)
        generator.resume()
        with pytest.raises(UnavailableError, match=f"The {service} at"):
            list(stream)
        generator.wait_until(running=0)


def test_a_call_outlasts_many_silent_keepalive_intervals(stack, generator, monkeypatch):
    """vLLM #55102: the server took the client's pings for abuse, and hung up."""
    options = dict(replica.CHANNEL_OPTIONS) | {"grpc.keepalive_time_ms": 100}
    monkeypatch.setattr(replica, "CHANNEL_OPTIONS", tuple(options.items()))
    generator.says, generator.pause_after = byte_ids("a"), 0
    with Client(**stack.addresses) as client, client.stream("Hi", max_tokens=2) as stream:
        time.sleep(5)  # gRPC pings once a second at most, and by default hangs up after a few.
        generator.resume()
        assert "".join(part.text for part in stream) == "aa"


def test_different_vocabularies_are_refused_and_an_unknown_one_is_not(client, generator):
    generator.vocabulary_hash = "another"
    with pytest.raises(MismatchError, match="vocabularies differ"):
        client.generate("Hi")
    assert generator.requests == []
    generator.vocabulary_hash = ""
    assert client.generate("Hi", max_tokens=1).usage.completion_tokens == 1


def test_the_fingerprint_follows_a_restart_of_either_service(own_stack):
    def fingerprint():
        return client.generate("Hi", max_tokens=1).system_fingerprint

    with Client(**own_stack.addresses) as client:
        first = client.info()
        assert fingerprint() == first.system_fingerprint
        own_stack.stop("tokenizer")
        own_stack.start_tokenizer(chat_template="{{ messages[0].content }}")
        second = fingerprint()
        with pytest.raises(MismatchError, match="tokenizer"), client.stream("Hi", info=first):
            pass
        own_stack.stop("generator")
        own_stack.generator.fingerprint = "weights-2"
        own_stack.start_generator()
        assert len({first.system_fingerprint, second, fingerprint()}) == 3


def test_no_token_is_given_under_a_stale_fingerprint(client, generator):
    stale = client.info()
    generator.fingerprint = "weights-2"
    with pytest.raises(MismatchError, match="generator"), client.stream("Hi", info=stale):
        pass
