"""Under load, a stream's tokens come several at a time."""

import asyncio

import pytest

from lockstep.errors import UnavailableError
from lockstep_generator.data.request import FinishReason, Token
from lockstep_generator.scheduling.sequence import Update
from lockstep_generator.server.delivery import Delivery, Inbox

pytestmark = pytest.mark.anyio
NEVER = 1e-9  # Messages a second.


@pytest.fixture
def anyio_backend():
    return "asyncio"


def says(sequence, token, **ending):
    return Update(sequence, tokens=[Token(token, -1.0, 1, [], [])], **ending)


def listen(delivery, sequence):
    """The ids of each message so far, and the task that reads them."""
    inbox, messages = delivery.inboxes.setdefault(sequence, Inbox()), []

    async def read():
        async for update in inbox:
            messages.append([token.id for token in update.tokens])

    return messages, asyncio.create_task(read())


async def step(delivery, *updates):
    delivery.deliver(updates)
    await asyncio.sleep(0)


async def test_tokens_gather_but_a_first_and_a_last_never_wait():
    delivery = Delivery(NEVER)
    (early, _), (late, _) = listen(delivery, "early"), listen(delivery, "late")
    for token in range(4):
        await step(delivery, says("early", token))
    await step(delivery, says("early", 4), says("late", 9))
    assert (early, late) == ([[0], [1]], [[9]])
    await step(delivery, says("early", 5, finish_reason=FinishReason.LENGTH))
    assert early == [[0], [1], [2, 3, 4, 5]]


async def test_held_tokens_come_though_no_step_follows():
    delivery = Delivery(50)
    messages, _ = listen(delivery, "one")
    for token in range(5):
        await step(delivery, says("one", token))
    async with asyncio.timeout(30):
        while messages[-1][-1] != 4:
            await asyncio.sleep(0.01)
    assert [token for message in messages for token in message] == [0, 1, 2, 3, 4]


async def test_held_tokens_come_before_an_error_and_none_after():
    delivery = Delivery(NEVER)
    messages, reading = listen(delivery, "one")
    for token in range(3):
        await step(delivery, says("one", token))
    delivery.deliver([Update("one", error=UnavailableError("Stuck.")), says("one", 3)])
    with pytest.raises(UnavailableError, match="Stuck"):
        await reading
    assert messages == [[0], [1], [2]]


async def test_tokens_of_two_fingerprints_never_share_a_message():
    inbox = Inbox()
    inbox.put(says("one", 0))
    inbox.put(says("one", 1, fingerprint="new"))
    inbox.put(says("one", 2, finish_reason=FinishReason.LENGTH))
    inbox.wake()
    seen = [(it.fingerprint, len(it.tokens), it.finish_reason) async for it in inbox]
    assert seen == [("", 1, None), ("new", 2, FinishReason.LENGTH)]
