"""What becomes of requests during an update or a pause."""

import asyncio
import threading

import pytest

from lockstep.errors import (
    AbortedError,
    DrainingError,
    MismatchError,
    OverloadedError,
    UnavailableError,
)
from lockstep.v1 import generator_pb2
from lockstep.v1 import weights_pb2 as pb
from tests.generator.updates.caller import read_answer, refusal
from tests.support.engines import bits_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.anyio


async def until(condition):
    async def holds():
        return condition()

    await eventually(holds)


async def held(caller, **fields):
    before, call = caller.hold.waiting, caller.start(**fields)
    await until(lambda: caller.hold.waiting > before)
    return call


async def test_running_requests_finish_first_and_new_ones_wait(serve, fresh, trained):
    async with serve() as caller:
        old = await caller.answer()
        running = await caller.midway(follow_updates=True)
        updating = asyncio.create_task(caller.update(trained))
        await until(lambda: not caller.hold.is_open)
        late = await held(caller)
        pinned = await held(caller, resume={"fingerprint": old.fingerprint})
        assert (await caller.info()).fingerprint == old.fingerprint
        caller.steps.go()
        await updating
        assert await read_answer(running) == old
        assert await read_answer(late) == await fresh(trained)
        assert type(await refusal(read_answer(pinned))) is MismatchError


async def test_a_commit_outlives_its_sender(serve, fresh, trained):
    async with serve() as caller:
        running = await caller.midway()
        update = await caller.turn()
        await update.check_folder(trained)
        await update.send(commit={})
        await until(lambda: not caller.hold.is_open)
        update.call.cancel()
        following = asyncio.create_task(caller.turn())
        caller.steps.go()
        assert (await following).state.weights.folder == str(trained)
        assert len((await read_answer(running)).tokens) == 12
        assert await caller.answer() == await fresh(trained)


async def test_updates_take_turns(serve, target, trained):
    async with serve() as caller:
        old, first = await caller.answer(), await caller.turn()
        second = asyncio.create_task(caller.turn())
        checked = await first.check_folder(trained)
        await first.send()
        await first.commit()
        assert (await second).state.weights == checked.source
        await (await second).check_folder(target)
        assert (await (await second).commit()).target.version == 2
        assert await caller.answer() == old


async def test_a_pause_that_waits(serve):
    async with serve(max_waiting=1) as caller:
        expected = await caller.answer()
        running = await caller.pause_midway("wait")
        assert await read_answer(running) == expected
        late = await held(caller)
        assert type(await refusal(caller.answer())) is OverloadedError
        assert (await caller.is_serving(), (await caller.info()).weights.paused) == (True, True)
        await caller.resume()
        assert (await read_answer(late), await caller.is_paused()) == (expected, False)


async def test_a_resume_ends_a_pause_that_still_waits(serve):
    async with serve() as caller:
        running, pausing = await caller.midway(), caller.pause("wait")
        await eventually(caller.is_paused)
        await caller.resume()
        await pausing
        caller.steps.go()
        assert await read_answer(running) == await caller.answer()


async def test_a_pause_that_aborts(serve):
    async with serve() as caller:
        expected = await caller.answer()
        messages = [it async for it in await caller.pause_midway("abort", follow_updates=True)]
        assert bits_of(token for it in messages for token in it.tokens) == expected.tokens[:4]
        finish = messages[-1].finish
        assert (finish.reason, finish.output_tokens) == (generator_pb2.FINISH_REASON_ABORT, 4)
        await caller.resume()
        released = await caller.pause_midway("abort")
        assert type(await refusal(read_answer(released))) is AbortedError
        await caller.resume()
        assert await caller.answer() == expected


async def test_a_kept_sequence_goes_on_unchanged(serve, target):
    async with serve() as caller:
        expected = await caller.answer()
        kept = await caller.pause_midway("keep")
        await caller.update(target)
        assert (await caller.info()).totals.generated_tokens == 12 + 4
        await caller.resume()
        assert await read_answer(kept) == expected


async def test_a_kept_sequence_goes_on_under_new_weights(serve, fresh, trained):
    async with serve() as caller:
        old = await caller.answer()
        kept = await caller.pause_midway("keep", follow_updates=True)
        checked = await caller.update(trained)
        assert await caller.is_paused()
        await caller.resume()
        messages = [it async for it in kept]
    (change,) = [index for index, it in enumerate(messages) if it.fingerprint]
    before, after = (
        bits_of(token for it in part for token in it.tokens)
        for part in (messages[:change], messages[change:])
    )
    assert (messages[0].start.fingerprint, before) == (old.fingerprint, old.tokens[:4])
    rest = await fresh(trained, {"resume": {"output_ids": [it[0] for it in before]}})
    assert (messages[change].fingerprint, after) == (checked.fingerprint, rest.tokens)


async def test_a_released_caller_never_gets_two_fingerprints(serve, trained):
    async with serve() as caller:
        kept = await caller.pause_midway("keep")
        await caller.update(trained)
        assert type(await refusal(read_answer(kept))) is MismatchError


async def test_a_drain_sends_away_what_a_pause_holds(serve):
    async with serve() as caller:
        calls = await caller.pause_midway("keep"), await held(caller)
        await caller.gate.drain()
        for call in calls:
            assert type(await refusal(read_answer(call))) is DrainingError


async def test_an_overtaken_pause_or_resume_is_ignored(serve):
    async with serve() as caller:
        await caller.resume(5)
        await caller.pause("keep", 4)
        assert not await caller.is_paused()
        await caller.pause("keep", 6)
        await caller.resume(5)
        state = (await caller.info()).weights
        assert (state.paused, state.pause_version) == (True, 6)


async def test_a_long_write_is_no_stuck_step(serve, trained):
    async with serve() as caller:
        decoder, began, going = caller.models.target, threading.Event(), threading.Event()
        decoder.reload = lambda it, reload=decoder.reload: began.set() or (going.wait(), reload(it))
        updating = asyncio.create_task(caller.update(trained))
        try:
            await until(began.is_set)
            assert not caller.worker.is_stuck(0)
            assert await caller.is_serving()
            assert (await caller.info()).weights.weights.folder != str(trained)
        finally:
            going.set()
        await updating


async def test_a_replica_that_is_behind_refuses_until_it_catches_up(serve, fresh, trained):
    async with serve() as caller:
        probe = await caller.turn()
        target = pb.Target(version=7, weights=(await probe.check_folder(trained)).source)
        probe.call.cancel()
        await (await caller.turn()).commit(target=target)
        assert type(await refusal(caller.answer())) is UnavailableError
        await caller.update(trained, target=pb.Target(version=3))
        assert (await caller.info()).weights.target == target
        assert await caller.answer() == await fresh(trained)


async def test_resetting_the_prefix_cache(serve):
    async def cached_tokens():
        first, *_ = [it async for it in caller.start(prompt_logprobs=None)]
        return first.start.cached_tokens

    async with serve() as caller:
        assert (await cached_tokens(), await cached_tokens()) == (0, 32)
        await caller.weights.ResetPrefixCache(pb.ResetPrefixCacheRequest())
        assert await cached_tokens() == 0
