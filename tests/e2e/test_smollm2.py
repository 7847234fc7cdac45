"""`lockstep serve` as real processes, on real weights, with the official client."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

import lockstep
from lockstep.settings import DEFAULT_DRAFT as MODEL
from tests.support.models import write_model
from tests.support.stack import serve, starting
from tests.support.tokenizers import write_byte_level_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI has retired completions.

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def stack():
    with serve(MODEL, "--draft", MODEL, "--speculate", 3) as stack:
        yield stack


@pytest.fixture(scope="module")
def client(stack):
    with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_chat_plain_and_streamed(client):
    ask = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 60}
    reply = client.chat.completions.create(**ask, extra_body={"return_speculation": True})
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert (choice.finish_reason, any(choice.drafted)) == ("stop", True)
    chunks = client.chat.completions.create(**ask, stream=True)
    assert "".join(it.choices[0].delta.content or "" for it in chunks) == choice.message.content
    assert [model.id for model in client.models.list()] == [MODEL]


class Place(BaseModel):
    city: str = Field(max_length=20)
    continent: Literal["Europe", "Asia"]


class Answer(BaseModel):
    place: Place
    certain: bool


def test_parse_with_a_pydantic_model(client):
    reply = client.chat.completions.parse(
        model=MODEL, messages=QUESTION, response_format=Answer, temperature=0, max_tokens=60
    )
    assert reply.choices[0].message.parsed.place == Place(city="Paris", continent="Europe")


class Weather(BaseModel):
    """The weather in a city."""

    city: Literal["Oslo", "Lima"]


def test_a_tool_round_trip_plain_and_streamed(client):
    def both_ways(**ask):
        ask |= {"model": MODEL, "tools": [openai.pydantic_function_tool(Weather)], "seed": 1}
        ask |= {"temperature": 0, "max_tokens": 60}
        (plain,) = client.chat.completions.parse(**ask).choices
        with client.chat.completions.stream(**ask, extra_body={"speculate": False}) as stream:
            (joined,) = stream.get_final_completion().choices
        index = {"tool_calls": {"__all__": {"index"}}}
        assert joined.message.model_dump(exclude=index) == plain.message.model_dump()
        assert joined.finish_reason == plain.finish_reason
        return plain

    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    asking = both_ways(messages=messages, tool_choice="required", parallel_tool_calls=False)
    assert (asking.finish_reason, asking.message.content) == ("tool_calls", None)
    (call,) = asking.message.tool_calls
    assert (call.function.name, call.function.parsed_arguments) == ("Weather", Weather(city="Oslo"))

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees and sunny."}
    answer = both_ways(messages=[*messages, asking.message, result])
    assert (answer.finish_reason, answer.message.tool_calls) == ("stop", None)
    assert "17" in answer.message.content


def test_an_answer_is_replayed_from_its_seed_in_a_crowd_with_no_speculation(client):
    def tell(topic, **options):
        return client.completions.create(
            model=MODEL, prompt=f"A story about {topic}:", max_tokens=24, logprobs=5, **options
        )

    first = tell("a fox")
    with ThreadPoolExecutor(5) as pool:
        crowd = [pool.submit(tell, topic) for topic in ("rain", "a fox", "the sea", "nothing")]
        again = tell("a fox", seed=first.seed, extra_body={"speculate": False})
    assert all(reply.result().choices for reply in crowd)
    assert (again.choices, again.system_fingerprint) == (first.choices, first.system_fingerprint)


@pytest.mark.parametrize("prompt", ["def f(n):\n", "So happy 😀😀😀"])
def test_alternatives_are_distinct_and_hold_the_true_best(client, stack, prompt):
    """vLLM #44319, SGLang #32290: after a newline, and inside an emoji."""
    reply = client.completions.create(
        model=MODEL, prompt=prompt, echo=True, logprobs=20, max_tokens=3, temperature=0
    )
    logprobs = reply.choices[0].logprobs
    assert all(len(row) >= 20 for row in logprobs.top_logprobs[1:])
    assert [max(row.values()) for row in logprobs.top_logprobs[-3:]] == logprobs.token_logprobs[-3:]


def test_the_python_client_scores_with_no_gateway(stack):
    with lockstep.Client(stack.tokenizer, stack.generator) as client:
        right, wrong = (
            client.score("The capital of France is", it) for it in (" Paris", " cheese")
        )
    assert right.logprob > wrong.logprob + 5
    assert (right.is_greedy, wrong.is_greedy) == (True, False)


def test_a_model_that_cannot_run_is_one_sentence(tmp_path):
    write_model(tmp_path, model_type="mamba", architectures=["MambaForCausalLM"])
    write_byte_level_tokenizer(tmp_path)
    with starting(tmp_path, stderr=subprocess.PIPE) as process:
        _, log = process.communicate()
    assert process.returncode == 1
    assert "has the architecture MambaForCausalLM" in log
    assert "Traceback" not in log
