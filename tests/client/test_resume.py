"""Calls that break at every place in a stream, and what may and may not follow."""

import asyncio
import itertools

import pytest

from lockstep import Client
from lockstep.client._cancelling import cancel_call
from lockstep.client._replicas.replica import Replica
from lockstep.errors import (
    DeadlineError,
    DrainingError,
    LockstepError,
    MismatchError,
    OverloadedError,
    UnavailableError,
    abort,
)
from lockstep.settings import Settings
from lockstep_tokenizer.service import TokenizerService
from tests.support.scripted import ScriptedGenerator
from tests.support.scripted_stack import byte_ids
from tests.support.waiting import wait_until

# Characters in several tokens, and a stop string that nearly matches twice before it does.
SAYS = byte_ids("é<EN <END日<END> never sent")
OPTIONS = {"n": 2, "seed": 1, "stop": "<END>", "logprobs": 2, "prompt_logprobs": 1, "echo": True}
PROMPT = "é " * 80  # Its scores come in three messages.


class BreakingTokenizer(TokenizerService):
    """Breaks one call, once it has taken its request number `breaks_at`."""

    breaks_at = None

    async def Detokenize(self, requests, context):
        count = itertools.count()
        async for response in super().Detokenize(requests, context):
            if next(count) == self.breaks_at:
                self.breaks_at = None
                await abort(context, UnavailableError("Gone."))
            yield response


class SilentGenerator(ScriptedGenerator):
    hangs = False

    async def GetInfo(self, request, context):
        await asyncio.sleep(3600 if self.hangs else 0)
        return await super().GetInfo(request, context)


@pytest.fixture
def other(stack):
    """A second generator, and its address."""
    generator = ScriptedGenerator(stack.generator.vocab_size)
    with stack.replica(generator) as address:
        yield generator, address


@pytest.fixture
def one_at_a_time(monkeypatch):
    """Each of the generator's messages goes to the tokenizer in a request of its own."""
    monkeypatch.setattr("lockstep.client._calls.generating.READ_AHEAD", 1)


@pytest.mark.parametrize("messages", range(1, 6))
def test_a_generator_that_keeps_breaking_changes_nothing(stack, generator, messages):
    generator.says = SAYS
    with Client(**stack.addresses, max_resumes=1000) as client:
        undisturbed = client.generate(PROMPT, max_tokens=40, **OPTIONS)
        generator.breaks_after = messages
        assert client.generate(PROMPT, max_tokens=40, **OPTIONS) == undisturbed
        assert client.status().resumes["generator"] >= 2
    assert undisturbed.text == "é<EN <END日"


@pytest.mark.parametrize(
    "prompt", [PROMPT, byte_ids("日本".encode()[:-1])], ids=["text", "cut ids"]
)
def test_a_tokenizer_may_break_at_any_message(stack, generator, one_at_a_time, prompt):
    generator.says, tokenizer = SAYS, BreakingTokenizer.load(stack.settings)
    with stack.replica(tokenizer) as at, Client(at, stack.addresses["generator"]) as client:
        undisturbed = client.generate(prompt, max_tokens=40, **OPTIONS)
        for place in range(messages := 1 + len(undisturbed.choices[0].tokens)):
            tokenizer.breaks_at = place
            assert client.generate(prompt, max_tokens=40, **OPTIONS) == undisturbed
        assert client.status().resumes == {"tokenizer": messages - 1, "generator": 0}


def test_the_end_of_an_echoed_prompt_is_kept_while_the_first_token_is_held(
    client, generator, one_at_a_time
):
    generator.says = byte_ids("<b")
    choice = client.generate(byte_ids(b"a\xe6"), max_tokens=2, echo=True, stop="<END>").choices[0]
    assert choice.prompt_text + choice.text == "a\ufffd<b"


@pytest.mark.parametrize("turns", range(3))
@pytest.mark.parametrize("name", ["Encode", "Generate", "Detokenize"])
def test_a_call_cut_off_as_it_starts_is_tried_again(
    stack, client, generator, monkeypatch, name, turns
):
    """As when its replica is found dead just then, some turns of the event loop later."""
    start, cut = Replica.start, []

    def cancel_after(call, turns, thaw):
        if turns:
            asyncio.get_running_loop().call_soon(cancel_after, call, turns - 1, thaw)
        else:
            cancel_call(call)
            thaw()

    def start_and_cut(replica, method, *request, **options):
        if cut or method is not getattr(replica.stub, name, None):
            return start(replica, method, *request, **options)
        thaw = stack.freeze()  # Else the answer may come before the cut.
        cut.append(start(replica, method, *request, **options))
        cancel_after(cut[0], turns, thaw)
        return cut[0]

    monkeypatch.setattr(Replica, "start", start_and_cut)
    generator.says = byte_ids("a")
    assert client.generate("Hi", max_tokens=2).text == "aa"
    assert cut[0].cancelled()


def test_a_request_that_breaks_every_generator_is_given_up(stack, generator, other):
    generator.breaks_after = other[0].breaks_after = 1
    both = [stack.addresses["generator"], other[1]]
    given_up = pytest.raises(UnavailableError, match=r"4 times.* 3 \(--max-resumes\)")
    with Client(stack.addresses["tokenizer"], both) as client, given_up:
        client.generate("Hi", ignore_eos=True)
    assert len(generator.requests) + len(other[0].requests) == 4


def test_a_drain_that_cuts_a_stream_is_named_as_the_cause(stack, generator):
    async def draining(request, context):
        if generator.requests:
            await abort(context, DrainingError("Stopping."))
        return await generator.GetInfo(request, context)

    only = ScriptedGenerator(generator.vocab_size)
    only.GetInfo, only.requests = draining, generator.requests
    only.breaks_after, only.breakage = 1, DrainingError("Stopping.")
    with (
        stack.replica(only) as address,
        Client(stack.addresses["tokenizer"], address, resume_seconds=0) as client,
        pytest.raises(UnavailableError, match=r"generator at .* was told to shut down"),
    ):
        client.generate("Hi", max_tokens=4, ignore_eos=True)


def test_a_drain_is_not_held_against_a_request(stack, generator):
    generator.says, generator.breaks_after = byte_ids("a"), 2
    generator.breakage = DrainingError("Stopping.")
    with Client(**stack.addresses, max_resumes=0) as client:
        assert client.generate("Hi", max_tokens=9).text == "a" * 9


def test_a_failure_inside_the_engine_is_not_tried_again(client, generator):
    generator.breaks_after, generator.breakage = 1, LockstepError("The engine failed.")
    with pytest.raises(LockstepError, match="The engine failed"):
        client.generate("Hi")
    assert len(generator.requests) == 1


def test_a_stream_never_resumes_on_another_fingerprint(stack, generator, other):
    generator.says, generator.pause_after = byte_ids("a"), 1
    generator.failure, other[0].fingerprint = UnavailableError("Gone."), "weights-2"
    both = [stack.addresses["generator"], other[1]]
    with (
        Client(**stack.addresses) as first,
        Client(stack.addresses["tokenizer"], both, resume_seconds=0) as client,
        client.stream("Hi", info=first.info()) as stream,
    ):
        wait_until(lambda: all(each.serving for each in client.status().replicas))
        generator.fingerprint = "weights-3"
        generator.resume()
        with pytest.raises(MismatchError, match="generator's fingerprint"):
            list(stream)
    assert other[0].requests == []


def test_nor_on_another_tokenizer(stack, generator, one_at_a_time):
    tokenizer = BreakingTokenizer.load(stack.settings)
    changed = TokenizerService.load(Settings(model=stack.settings.model, chat_template="{{ 1 }}"))
    generator.says, generator.pause_after, tokenizer.breaks_at = byte_ids("a"), 1, 2
    with (
        stack.replica(tokenizer) as address,
        Client(address, stack.addresses["generator"], resume_seconds=0) as client,
        client.stream("Hi") as stream,
    ):
        tokenizer._tokenizer = changed._tokenizer
        generator.resume()
        with pytest.raises(MismatchError, match="tokenizer's fingerprint"):
            list(stream)


def test_a_stream_waits_for_its_only_generator_while_new_requests_are_refused(stack, generator):
    generator.says, generator.pause_after = byte_ids("abc"), 2
    with Client(**stack.addresses) as client, client.stream("Hi", max_tokens=6) as stream:
        text = next(stream).text
        stack.stop("generator")
        try:
            with pytest.raises(UnavailableError, match="The generator at"):
                client.generate("Hi")
        finally:
            generator.pause_after = None
            stack.start_generator()
        assert text + "".join(part.text for part in stream) == "abcabc"


def test_a_resumed_stream_waits_out_a_full_queue(stack, generator):
    refusals = iter([None, OverloadedError("Full."), OverloadedError("Full.")])
    generator.says, generator.breaks_after = byte_ids("a"), 3
    generator.refusal = lambda request: next(refusals, None)
    with Client(**stack.addresses, max_resumes=1000) as client:
        assert client.generate("Hi", max_tokens=5).text == "aaaaa"
    assert len(generator.requests) >= 4


def test_a_generator_that_goes_silent_loses_its_streams(stack, generator):
    silent = SilentGenerator(generator.vocab_size)
    silent.says = generator.says = byte_ids("ab")
    silent.pause_after, tokenizer = 1, stack.addresses["tokenizer"]
    with Client(**stack.addresses) as first:
        info = first.info()
    generator.fingerprint = "not yet"
    with (
        stack.replica(silent) as address,
        Client(tokenizer, [address, stack.addresses["generator"]], hang_seconds=3) as client,
        client.stream("Hi", info=info, max_tokens=4) as stream,
    ):
        text = next(stream).text
        silent.hangs, generator.fingerprint = True, silent.fingerprint
        assert text + "".join(part.text for part in stream) == "abab"
    assert generator.requests[0].resume.output_ids == byte_ids("a")


def test_a_deadline_reaches_the_generator_and_ends_the_request(client, generator):
    client.generate("Hi", max_tokens=1, timeout=1000)
    client.generate("Hi", max_tokens=1)
    assert 0 < generator.seconds_left[0] < 1100  # gRPC rounds it up.
    assert generator.seconds_left[1] is None
    generator.pause_after = 0
    with pytest.raises(DeadlineError):
        client.generate("Hi", n=2, timeout=0.2)
    generator.wait_until(running=0)
