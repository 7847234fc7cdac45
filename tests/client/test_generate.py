"""What the client sends, and what it makes of the answers."""

import asyncio
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lockstep import AsyncClient, Chat, Client
from lockstep.client import AsyncStream, Options, Stream, Usage
from lockstep.client._requests import wire
from lockstep.errors import InvalidRequestError
from lockstep.v1 import generator_pb2 as pb
from tests.support.scripted import END_TOKEN
from tests.support.scripted_stack import byte_ids

HI = [{"role": "user", "content": "Hi"}]


def test_a_token_joins_what_both_services_say_of_it(client, generator):
    generator.says = [*byte_ids("ab"), END_TOKEN]
    completion = client.generate("_`", logprobs=2)
    (choice,) = completion.choices
    a, b, end = choice.tokens
    assert (completion.text, choice.finish_reason, choice.stop_reason) == ("ab", "stop", None)
    assert (a.id, a.text, a.data, a.offset, a.rank, a.drafted) == (100, "a", b"a", 2, 1, False)
    assert a.logprob == float(np.float32(-1 / 7))
    assert [(it.id, it.text, it.data) for it in b.alternatives] == [
        (101, "b", b"b"),
        (102, "c", b"c"),
    ]
    assert (b.drafted, end.id, end.text, end.offset) == (True, END_TOKEN, "", 4)
    assert completion.usage == Usage(prompt_tokens=2, completion_tokens=3, cached_tokens=0)


def test_every_option_reaches_the_generator(client, generator):
    sampling = {
        "seed": -(2**63),
        "temperature": 0.5,
        "top_k": 7,
        "top_p": 0.0,
        "min_p": 0.1,
        "repetition_penalty": 1.5,
        "frequency_penalty": 0.25,
        "presence_penalty": -0.25,
        "logit_bias": {5: -100},
    }
    rest = {
        "max_tokens": 3,
        "min_tokens": 2,
        "ignore_eos": True,
        "stop_token_ids": [9],
        "logprobs": 4,
        "prompt_logprobs": 0,
        "speculate": False,
        "priority": -3,
        "cache_salt": "tenant",
        "request_id": "one",
    }
    client.generate([7, 8], logprobs_mode="processed", **sampling, **rest)
    expected = pb.GenerateRequest(
        prompt_ids=[7, 8],
        sampling=pb.Sampling(**sampling),
        logprobs_mode=pb.LOGPROBS_MODE_PROCESSED,
        resume=pb.Resume(fingerprint=generator.fingerprint),
        follow_updates=True,
        **rest,
    )
    assert generator.requests == [expected]


def test_options_left_out_stay_unset(client, generator):
    generator.says = [END_TOKEN]
    client.generate([7], seed=0, max_tokens=None, top_k=-1)
    resume = {"fingerprint": generator.fingerprint}
    expected = pb.GenerateRequest(prompt_ids=[7], sampling={"seed": 0}, resume=resume)
    expected.request_id = generator.requests[0].request_id
    expected.follow_updates = True
    assert generator.requests == [expected]
    assert len(expected.request_id) == 32


@pytest.mark.parametrize("name", Options.__annotations__)
def test_every_documented_option_is_checked(name):
    with pytest.raises(InvalidRequestError) as refusal:
        wire.template({name: object()})
    assert refusal.value.param == name


def test_a_misspelled_option_is_a_type_error(client):
    with pytest.raises(TypeError, match="max_token'"):
        client.generate("Hi", max_token=3)
    with pytest.raises(TypeError, match="'host'"):
        Client(host="elsewhere")


@pytest.mark.parametrize("key", ["from a file\n", "clé"])
def test_a_key_that_no_header_can_hold_is_refused_at_once(key):
    with pytest.raises(ValueError, match="api_key must be printable ASCII"):
        Client(api_key=key)


@pytest.mark.parametrize(("blocking", "awaited"), [(Client, AsyncClient), (Stream, AsyncStream)])
def test_the_blocking_classes_have_every_method(blocking, awaited):
    assert {name for name in dir(awaited) if not name.startswith("_")} <= set(dir(blocking))


def test_a_collected_stream_is_the_plain_answer(client):
    with client.stream("Hi", seed=1, n=2, max_tokens=9) as stream:
        assert stream.collect() == client.generate("Hi", seed=1, n=2, max_tokens=9)
    assert len(stream.timings()) == 2


def test_a_chosen_seed_fits_a_double_and_replays(client):
    answers = [client.generate("Hi", max_tokens=8, n=2) for _ in range(8)]
    assert len({it.seed for it in answers}) == 8
    assert all(0 <= it.seed < 2**53 for it in answers)
    assert client.generate("Hi", max_tokens=8, n=2, seed=answers[0].seed) == answers[0]


def test_choices_are_ordered_by_prompt_then_sample(client, generator):
    prompts = ["a", [5, 6, 7], Chat(HI)]
    together = client.generate(prompts, n=2, seed=1, max_tokens=4)
    assert sorted(it.sample_index for it in generator.requests) == [0, 0, 0, 1, 1, 1]
    alone = [client.generate(prompt, n=2, seed=1, max_tokens=4) for prompt in prompts]
    assert [it.index for it in together.choices] == list(range(6))
    assert [it.tokens for it in together.choices] == [
        choice.tokens for each in alone for choice in each.choices
    ]
    assert together.usage.prompt_tokens == sum(it.usage.prompt_tokens for it in alone)


def test_samples_that_share_a_prompt_do_not_count_as_cache_hits(client, generator):
    generator.cached_tokens = lambda request: 16 if request.sample_index == 1 else 32
    usage = client.generate([5] * 40, n=3, max_tokens=1).usage
    assert usage == Usage(prompt_tokens=40, completion_tokens=3, cached_tokens=16)


def test_numpy_ids_and_numbers_are_welcome(client, generator):
    client.generate(np.array([[5, 6]]), max_tokens=np.int64(1), temperature=np.float32(0.5))
    (request,) = generator.requests
    assert (request.prompt_ids, request.max_tokens, request.sampling.temperature) == (
        [5, 6],
        1,
        0.5,
    )


def test_chat_uses_the_template(client, generator):
    generator.says = [*byte_ids("Yo"), END_TOKEN]
    encoding = client.encode(Chat(HI))
    assert client.chat(HI).text == "Yo"
    assert encoding.text == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert generator.requests[0].prompt_ids == encoding.ids
    assert client.decode(encoding.ids) == encoding.text


@pytest.mark.parametrize("size", range(1, 9))
def test_usage_and_reason_come_from_the_cut(client, generator, size):
    """vLLM #49391, SGLang #31599: a stop string, then the end token, in one run of tokens."""
    generator.says = [*byte_ids("abcde"), END_TOKEN]
    generator.message_sizes = lambda: itertools.repeat(size)
    completion = client.generate("Hi", stop=["de", "cd"])
    (choice,) = completion.choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("ab", "stop", "cd")
    assert [token.text for token in choice.tokens] == ["a", "b", "", ""]
    assert completion.usage.completion_tokens == 4


def test_a_stream_gives_parts_before_the_end(client, generator):
    generator.says, generator.pause_after = byte_ids("abc"), 1
    with client.stream("Hi", max_tokens=3, echo=True) as stream:
        first = next(stream)
        generator.resume()
        rest = list(stream)
    assert (first.text, first.prompt_text, first.finish_reason) == ("a", "Hi", None)
    assert "".join(part.prompt_text + part.text for part in rest) == "bc"
    assert (rest[-1].finish_reason, stream.usage().completion_tokens) == ("length", 3)


def test_tokens_that_have_arrived_share_a_message(stack, generator):
    generator.says = byte_ids("a")

    async def read_late():
        async with (
            AsyncClient(**stack.addresses) as client,
            client.stream("Hi", max_tokens=200) as stream,
        ):
            await asyncio.to_thread(generator.wait_until, running=0)
            await client.info()
            return [part.text async for part in stream]

    texts = asyncio.run(read_late())
    assert "".join(texts) == "a" * 200
    assert len(texts) < 200


def test_an_output_longer_than_the_read_ahead_is_whole(client, generator):
    generator.says = byte_ids("ab")
    assert client.generate("Hi", max_tokens=1000).text == "ab" * 500


def test_threads_share_a_client(client):
    def answer(seed):
        return client.generate("Hi", seed=seed, max_tokens=20)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, range(16))) == list(map(answer, range(16)))


def test_the_blocking_client_works_inside_a_running_loop(client, generator):
    generator.says = byte_ids("a")

    async def notebook_cell():
        return client.generate("Hi", max_tokens=2).text

    assert asyncio.run(notebook_cell()) == "aa"


def test_settings_load_without_grpc():
    code = "import sys, lockstep.settings; print('grpc' in sys.modules, lockstep.Client.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False Client\n"
