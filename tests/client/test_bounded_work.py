"""What a large request may cost: the client's refusals by size, its fan-out, and what it frees."""

import asyncio
import gc
import threading
import time

import numpy as np
import psutil
import pytest
from grpc.aio._call import UnaryStreamCall

from lockstep import AsyncClient, Chat, Client
from lockstep.client import stream as stream_module
from lockstep.client._calls.detokenizing import Detokenizing
from lockstep.client._requests import checks, wire
from lockstep.errors import InvalidRequestError
from tests.support.scripted_stack import byte_ids
from tests.support.waiting import eventually, wait_until

HI = [{"role": "user", "content": "Hi"}]


def never(*_):
    raise AssertionError("This work was to be spared.")


@pytest.mark.parametrize("ids", [range(8_000_000), np.zeros(8_000_000, np.int8)])
def test_8_million_ids_are_refused_unread_and_unsent(client, generator, monkeypatch, ids):
    monkeypatch.setattr(checks, "token_ids", never)
    for prompt in (ids, ["Hi", ids]):
        with pytest.raises(InvalidRequestError, match="the prompt has 8000000") as refusal:
            client.generate(prompt)
        assert (refusal.value.param, generator.requests) == ("prompt", [])


@pytest.mark.parametrize(
    ("chat", "param"), [(Chat(HI * 500_000), "messages"), (Chat(HI, tools=[{}] * 2049), "tools")]
)
def test_too_many_messages_or_tools_are_refused_unread(client, monkeypatch, chat, param):
    monkeypatch.setattr(wire, "encode_request", never)
    with pytest.raises(InvalidRequestError, match=f"--max-{param}") as refusal:
        client.generate(chat)
    assert refusal.value.param == param


def rows_asked_for(generator):
    return [it.resume.prompt_rows for it in generator.requests if it.HasField("prompt_logprobs")]


def test_each_prompt_is_scored_once_and_its_samples_share_the_tokens(client, generator):
    prompts, options = ["é " * 80, [5, 6, 7]], {"prompt_logprobs": 2, "max_tokens": 2}
    choices = client.generate(prompts, n=5, **options).choices
    assert len(rows_asked_for(generator)) == 2
    for samples, prompt in zip((choices[:5], choices[5:]), prompts, strict=True):
        alone = client.generate(prompt, **options).choices[0].prompt_tokens
        assert [it.prompt_tokens for it in samples] == [alone] * 5
        assert len({id(it.prompt_tokens[-1]) for it in samples}) == 1
        assert len({id(it.prompt_tokens) for it in samples}) == 5  # A caller may add to one.


def test_a_resume_sends_only_the_scores_that_are_missing(stack, client, generator):
    options = {"prompt_logprobs": 1, "max_tokens": 1, "n": 3, "seed": 1}
    expected = client.generate([5] * 250, **options).choices
    generator.requests.clear()
    generator.breaks_after = 1
    with Client(**stack.addresses, max_resumes=50) as patient:
        assert patient.generate([5] * 250, **options).choices == expected
    assert rows_asked_for(generator) == sorted(rows_asked_for(generator))
    assert {it.sample_index for it in generator.requests if it.HasField("prompt_logprobs")} == {0}
    assert set(rows_asked_for(generator)) == {0, 100, 200}


def test_the_others_have_the_scores_when_the_first_sample_has_long_stopped(client, generator):
    options = {"prompt_logprobs": 1, "max_tokens": 40, "n": 4, "seed": 1, "ignore_eos": True}
    whole = client.generate("Hello", **options).choices
    choices = client.generate("Hello", **options, stop_token_ids=[whole[0].tokens[0].id]).choices
    assert len(choices[0].tokens) == 1 < len(choices[1].tokens)
    assert [it.prompt_tokens for it in choices] == [whole[0].prompt_tokens] * 4


def test_long_prompts_become_objects_only_as_the_reader_takes_them(stack, generator, monkeypatch):
    monkeypatch.setattr(stream_module, "_UNREAD_PROMPT_LOGPROBS", 1)

    async def main():
        async with (
            AsyncClient(**stack.addresses) as client,
            client.stream([[5] * 300] * 8, prompt_logprobs=1, max_tokens=0) as stream,
        ):
            await stream.batched()

            async def two_wait():
                return stream._parts.qsize() >= 2

            await eventually(two_wait)
            await client.generate([5] * 600, prompt_logprobs=1, max_tokens=0)
            assert stream._parts.qsize() == 2
            return await stream.collect()

    assert [len(it.prompt_tokens) for it in asyncio.run(main()).choices] == [300] * 8


def test_a_small_request_passes_one_with_a_thousand_sequences(stack, generator, monkeypatch):
    """The large one's messages to the tokenizer are held, and must leave room for others'."""
    generator.says, held, advance = byte_ids("a"), [], Detokenizing._exchange

    async def main():
        small_is_done = asyncio.Event()

        async def exchange(self, request):
            if self._opening.open.request_id == "large" and request.rows:
                held.append(request)
                await small_is_done.wait()
            return await advance(self, request)

        async def some_are_held():
            return held

        monkeypatch.setattr(Detokenizing, "_exchange", exchange)
        async with AsyncClient(**stack.addresses) as client:
            options = {"n": 128, "max_tokens": 1, "request_id": "large"}
            large = asyncio.create_task(client.generate([[5]] * 8, **options))
            while not generator.requests:
                await asyncio.sleep(0)
            await client.generate([5], max_tokens=1, request_id="small")
            assert len(generator.requests) < 512  # It did not queue behind the large one's calls.
            await eventually(some_are_held)
            assert (await client.generate([5], max_tokens=1)).text == "a"
            assert len(held) == 4
            small_is_done.set()
            assert len((await large).choices) == 1024

    asyncio.run(main())


def test_clients_that_are_dropped_free_their_threads_and_descriptors(stack, client):
    def in_use():
        time.sleep(0.5)  # A collection holds the GIL, which the closing threads need.
        gc.collect()
        threads = sum(thread.name == "lockstep" for thread in threading.enumerate())
        return threads, psutil.Process().num_fds()

    client.info()
    threads, descriptors = in_use()
    dropped = [Client(**stack.addresses) for _ in range(20)]
    assert all(it.generate("Hi", max_tokens=1).choices for it in dropped)
    assert in_use() >= (threads + 20, descriptors + 60)
    dropped.clear()
    wait_until(lambda: in_use() <= (threads, descriptors))


def test_a_stream_outlives_the_client_that_made_it(stack, generator):
    generator.says = byte_ids("a")
    stream = Client(**stack.addresses).stream("Hi", max_tokens=3)
    gc.collect()
    with stream:
        assert stream.collect().text == "aaa"


def test_a_dropped_async_client_leaves_no_task(stack, generator):
    async def no_other_task():
        gc.collect()
        return len(asyncio.all_tasks()) == 1

    async def main():
        assert (await AsyncClient(**stack.addresses).generate("Hi", max_tokens=1)).choices
        await eventually(no_other_task)

    asyncio.run(main())


def test_leaving_ends_reads_by_their_call_since_grpc_leaks_one_whose_task_is_cancelled(
    stack, generator, monkeypatch
):
    generator.says, generator.pause_after = byte_ids("ab"), 1
    exchange, exchanging = Detokenizing._exchange, asyncio.Event()

    async def unanswered(self, request):
        if not request.rows:
            return await exchange(self, request)
        exchanging.set()
        with self._tokenizer.calling():
            return await self._call.read()

    monkeypatch.setattr(Detokenizing, "_exchange", unanswered)

    async def leave():
        async with AsyncClient(**stack.addresses) as client:
            async with client.stream("Hi") as stream:
                stream._start_pumps(1)
                await exchanging.wait()
                tasks = [*stream._pumps, stream._sequences[0]._generating._reader]
            await asyncio.wait(tasks)
            return [(task.cancelled(), task.cancelling()) for task in tasks]

    assert asyncio.run(leave()) == [(True, 0)] * 2
    generator.wait_until(running=0, cancelled=1)


def test_no_read_follows_a_cancel_since_grpc_leaks_one_that_fails(stack, generator, monkeypatch):
    generator.says, read, was_cancelled = byte_ids("ab"), UnaryStreamCall._read, []

    def watched(call):
        was_cancelled.append(call.cancelled())
        return read(call)

    monkeypatch.setattr(UnaryStreamCall, "_read", watched)
    monkeypatch.setattr("lockstep.client._calls.generating.READ_AHEAD", 2)

    async def leave():
        async with AsyncClient(**stack.addresses) as client:
            async with client.stream("Hi", max_tokens=9) as stream:
                source = stream._sequences[0]._generating
                await source.wait_for(2)  # Then the reader waits for room.
            await asyncio.wait([source._reader])

    asyncio.run(leave())
    assert set(was_cancelled) == {False}
