"""The official client, as its users call it."""

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from lockstep.errors import LockstepError, OverloadedError
from tests.support.scripted import END_TOKEN, MODEL
from tests.support.scripted_gateway import CHAT, COMPLETIONS, HI
from tests.support.scripted_stack import byte_ids

# The package marks its completions call as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture
def client(gateway):
    url = str(gateway.http.base_url.join("/v1"))
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0, http_client=http) as client:
        yield client


def test_completions(client, generator):
    generator.says = [*byte_ids("né"), END_TOKEN]
    plain = client.completions.create(model=MODEL, prompt="Hi")
    chunks = client.completions.create(model=MODEL, prompt="Hi", stream=True)
    assert plain.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == "né"
    assert (plain.choices[0].finish_reason, plain.usage.total_tokens) == ("stop", 6)


def test_chat(client, generator):
    generator.says = [*byte_ids("né"), END_TOKEN]
    plain = client.chat.completions.create(model=MODEL, messages=HI, logprobs=True, top_logprobs=2)
    chunks = client.chat.completions.create(model=MODEL, messages=HI, stream=True)
    (choice,) = plain.choices
    assert choice.message.content == "".join(it.choices[0].delta.content for it in chunks) == "né"
    assert [it.token for it in choice.logprobs.content] == ["n", r"bytes:\xc3", r"bytes:\xa9", ""]
    assert [it.bytes for it in choice.logprobs.content[:3]] == [[0x6E], [0xC3], [0xA9]]
    assert [it.token for it in choice.logprobs.content[1].top_logprobs] == ["o", "p"]


def test_replies_pass_the_packages_own_validation(gateway):
    chat = {"messages": HI, "max_tokens": 4, "logprobs": True, "top_logprobs": 1, "n": 2}
    assert len(Completion(**gateway.reply(COMPLETIONS, prompt="Hi", logprobs=1)).choices) == 1
    assert len(ChatCompletion(**gateway.reply(CHAT, **chat)).choices) == 2
    chunks = gateway.chunks(CHAT, **chat, stream_options={"include_usage": True})
    assert [ChatCompletionChunk(**chunk) for chunk in chunks][-1].choices == []


def test_the_stream_helper_rebuilds_the_plain_reply(client):
    """vLLM #11898: `n: 4` with a seed, streamed."""
    asked = {"model": MODEL, "messages": HI, "n": 4, "seed": 7, "max_tokens": 12}
    asked |= {"logprobs": True, "top_logprobs": 2}
    plain = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot

    def essence(choice):
        return choice.message.role, choice.message.content, choice.logprobs.content

    assert list(map(essence, joined.choices)) == list(map(essence, plain.choices))
    assert len({choice.message.content for choice in joined.choices}) == 4
    finished = [it.index for chunk in chunks for it in chunk.choices if it.finish_reason]
    assert sorted(finished) == [0, 1, 2, 3]
    assert joined.usage == plain.usage


def test_models(client):
    (listed,) = client.models.list()
    assert (listed.id, listed.root, listed.max_model_len) == (MODEL, MODEL, 8192)
    assert client.models.retrieve(MODEL).id == MODEL


@pytest.mark.parametrize("stream", [False, True])
def test_error_classes(client, generator, stream):
    def chat(model=MODEL, **fields):
        client.chat.completions.create(model=model, messages=HI, stream=stream, **fields)

    with pytest.raises(
        openai.BadRequestError, match="This model's maximum context length is"
    ) as it:
        chat(max_completion_tokens=9000)
    assert (it.value.param, it.value.code) == ("max_completion_tokens", "context_length_exceeded")
    with pytest.raises(openai.NotFoundError, match="'scripted'") as it:
        chat(model="gpt-4")
    assert it.value.code == "model_not_found"
    generator.refusal = lambda request: OverloadedError("Too many are waiting.")
    with pytest.raises(openai.RateLimitError) as it:
        chat()
    assert it.value.response.headers["retry-after"] == "1"
    generator.refusal = lambda request: LockstepError("The engine failed.")
    with pytest.raises(openai.InternalServerError, match="The engine failed"):
        chat()


def test_a_failure_mid_stream_is_raised(client, generator):
    generator.says, generator.pause_after = byte_ids("a"), 1
    generator.failure = LockstepError("The engine failed.")
    stream = client.completions.create(model=MODEL, prompt="Hi", stream=True)
    assert next(stream).choices[0].text == "a"
    generator.resume()
    with pytest.raises(openai.APIError, match="The engine failed"):
        next(stream)
