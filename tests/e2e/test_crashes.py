"""Real processes, killed and frozen under live streams."""

import signal
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from tests.support.models import write_model
from tests.support.processes import service_processes
from tests.support.replies import essence, joined, samples
from tests.support.stack import serve
from tests.support.tokenizers import write_byte_level_tokenizer
from tests.support.waiting import wait_until

COMMON = {"seed": 7, "max_tokens": 500, "ignore_eos": True, "return_token_ids": True}
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2}
# Nearly any text may begin one of these, so some is nearly always held back.
NEAR_STOPS = [letter + "\0\0\0" for letter in "\ufffd abcdefghijklmnopqrstuvwxyz"]
REQUESTS = [
    ("/v1/completions", {"prompt": "Hello é", "n": 3, "logprobs": 2, "echo": True, **PENALTIES}),
    ("/v1/completions", {"prompt": [[5, 6], [7]], "stop": NEAR_STOPS, "logprobs": 1}),
    ("/v1/completions", {"prompt": "the world", "temperature": 0, "prompt_logprobs": 1}),
    (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "Hi"}], "n": 2, "logprobs": True, "top_p": 0.9},
    ),
]
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


class Fleet:
    def __init__(self, stack, http):
        self.stack, self.http = stack, http
        replies = [http.post(path, json=COMMON | body) for path, body in REQUESTS]
        self.undisturbed = [essence(reply.json()) for reply in replies]

    def metric(self, name):
        return samples(self.http.get("/metrics").text, name)

    def disturb(self, service, number, replicas):
        """Signal that many replicas under every stream. Returns how many sequences resumed."""
        wait_until(lambda: sum(self.metric("lockstep:serving").values()) == 4)
        before = self.metric("lockstep:resumes_total")[service,]
        victims = list(service_processes(self.stack, service).values())[:replicas]
        with ExitStack() as streams:
            # The status is held until the first token, so each of these is under way.
            responses = [
                streams.enter_context(self.http.stream("POST", path, json=COMMON | body | STREAM))
                for path, body in REQUESTS
            ]
            for victim in victims:
                victim.send_signal(number)
                streams.callback(thaw, victim)
            assert [joined(response.iter_lines()) for response in responses] == self.undisturbed
        return self.metric("lockstep:resumes_total")[service,] - before


def thaw(process):
    with suppress(psutil.NoSuchProcess):
        process.resume()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashes")
    write_model(folder, write_byte_level_tokenizer(folder), max_position_embeddings=1024)
    flags = ["--replicas=2", f"--draft={folder}", "--speculate=2", "--hang-seconds=4"]
    # A starved machine may make any replica look hung, and a restart slow.
    flags += ["--max-resumes=99", "--resume-seconds=240", "--drain-seconds=240"]
    with (
        serve(folder, *flags) as stack,
        httpx.Client(base_url=stack.url, timeout=280, trust_env=False) as http,
    ):
        yield Fleet(stack, http)


@pytest.mark.parametrize(
    ("service", "number", "replicas"),
    [
        ("generator", signal.SIGSTOP, 1),
        ("tokenizer", signal.SIGSTOP, 1),
        ("tokenizer", signal.SIGKILL, 1),
        ("generator", signal.SIGKILL, 1),
        ("generator", signal.SIGKILL, 2),
    ],
    ids=lambda it: getattr(it, "name", it),
)
def test_every_stream_equals_its_undisturbed_answer(fleet, service, number, replicas):
    # If this process is starved, the streams may end before the signal, which proves nothing.
    assert any(fleet.disturb(service, number, replicas) for _ in range(5))
    wait_until(lambda: not any(fleet.metric("vllm:kv_cache_usage_perc").values()))
