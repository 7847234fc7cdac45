"""Ranks as users start them: by a flag, under torchrun and in `LLM`, on a hybrid with experts."""

import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import chain

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from lockstep import LLM, Client
from lockstep.probe import is_serving
from lockstep.training import exact_logprobs
from tests.support.adapters import write_adapter
from tests.support.families import write_family
from tests.support.stack import LOCKSTEP, clean_environment, free_port
from tests.support.tokenizers import write_byte_level_tokenizer
from tests.support.waiting import wait_until

OPTIONS = {"seed": 7, "max_tokens": 900, "ignore_eos": True, "return_routed_experts": True}
FLAGS = ["--device=cpu", "--threads=1", "--speculate=off"]


def write(folder, **options):
    size = write_byte_level_tokenizer(folder)
    sizes = {"vocab_size": size, "max_position_embeddings": 1024}
    return write_family(folder, "qwen3_next", torch.bfloat16, **sizes | options)


def bits(*parts):
    tokens = chain.from_iterable(part.prompt_tokens + part.tokens for part in parts)
    return [(it.id, it.logprob, it.rank, it.routed_experts) for it in tokens]


@contextmanager
def started(*command):
    with subprocess.Popen(list(map(str, command)), env=clean_environment()) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    each.kill()


def ready(process, port):
    wait_until(lambda: process.poll() is not None or is_serving(f"127.0.0.1:{port}"))
    assert process.poll() is None
    return f"127.0.0.1:{port}"


@contextmanager
def service(name, model, *flags):
    with started(*LOCKSTEP, name, model, "--port", port := free_port(), *flags) as process:
        yield process, ready(process, port)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def one_rank(model):
    """The addresses of a tokenizer and a generator, and the answer that they give."""
    with service("tokenizer", model) as (_, words), service("generator", model, *FLAGS) as (_, ids):
        with Client(words, ids) as client:
            answer = client.generate("Hello", **OPTIONS)
        yield words, ids, answer


@pytest.mark.parametrize(
    ("size", "victim", "number"),
    [
        (1, 0, signal.SIGKILL),
        (2, 0, signal.SIGKILL),
        (2, 1, signal.SIGKILL),
        (2, 1, signal.SIGSTOP),
    ],
    ids=lambda it: getattr(it, "name", it),
)
def test_a_stream_outlives_a_rank_on_a_replica_of_one(model, one_rank, size, victim, number):
    words, spare, expected = one_rank
    flags = *FLAGS, f"--tensor-parallel-size={size}", "--max-step-seconds=6", "--draft", model
    with service("generator", model, *flags) as (process, address):
        family = [first := psutil.Process(process.pid), *first.children()]
        ranks = [it for it in family if "lockstep_generator" in it.cmdline()]
        held = next(
            it
            for it in psutil.Process().children()
            if it.environ().get("LOCKSTEP_PORT") == spare.partition(":")[2]
        )
        held.suspend()  # So that the stream starts on the other.
        try:
            with (
                Client(words, f"{address},{spare}") as client,
                client.stream("Hello", **OPTIONS) as stream,
            ):
                parts = [next(parts_to_come := iter(stream))]
                ranks[victim].send_signal(number)
                held.resume()
                parts += parts_to_come
                assert client.status().resumes["generator"] == 1
        finally:
            held.resume()
        assert (len(ranks), bits(*parts)) == (size, bits(*expected.choices))
        wait_until(lambda: all(map(is_gone, family)))
        assert process.wait() != 0


def test_two_torchrun_commands_make_one_generator(model, one_rank):
    words, _, expected = one_rank
    port, meeting = free_port(), ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nnodes=2", *meeting
    generator = "-m", "lockstep.cli", "generator", model, "--port", port, *FLAGS
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(started(*torchrun, f"--node-rank={at}", *generator))
            for at in (0, 1)
        ]
        with Client(words, ready(nodes[0], port)) as client:
            answer = client.generate("Hello", **OPTIONS | {"max_tokens": 40})
        ranks = [rank for node in nodes for rank in psutil.Process(node.pid).children()]
        nodes[0].terminate()
        wait_until(lambda: all(map(is_gone, ranks)))
    assert answer.system_fingerprint == expected.system_fingerprint
    assert (
        bits(*answer.choices) == bits(*expected.choices)[: len(answer.choices[0].prompt_ids) + 40]
    )


def test_grammars_updates_adapters_and_traces_reach_every_rank(model, tmp_path):
    trained = AutoModelForCausalLM.from_pretrained(model, experts_implementation="eager")
    with torch.no_grad():
        for weight in trained.parameters():
            weight *= 1.1
    adapter = write_adapter(
        tmp_path / "adapter", model, targets=["q_proj", "in_proj_qkvz", "out_proj"]
    )

    def history(size):
        asked = OPTIONS | {"max_tokens": 12, "ignore_eos": False}
        with LLM(model, tensor_parallel_size=size, threads=1, device="cpu", speculate=2) as llm:
            answers = [llm.generate("Hi", structured_outputs={"regex": "[a-m ]+"}, **asked)]
            exact = exact_logprobs(llm, trained, [5, 6, 7, 8]).tolist()
            llm.load_adapter("tuned", adapter)
            answers += [llm.generate("Hi", adapter=it, **asked) for it in (None, "tuned")]
            llm.unload_adapter("tuned")
            answers.append(llm.generate("Hi", **asked))
        return exact, [(it.system_fingerprint, bits(*it.choices)) for it in answers]

    alone = history(1)
    assert len({fingerprint for fingerprint, _ in alone[1]}) == 3
    assert history(2) == alone
