"""`LLM` as a guest in another program: what it starts, it ends, and it changes nothing else."""

import asyncio
import json
import os
import re
import stat
import subprocess
import sys
import tempfile
import threading
import weakref
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from lockstep import LLM
from lockstep.errors import UnavailableError
from lockstep.llm import StartupError, local_client
from lockstep.settings import Settings
from lockstep_generator.engine.loop import Engine
from lockstep_generator.models.decoder import Decoder
from lockstep_generator.server.worker import Worker
from lockstep_generator.startup import loading
from tests.support.waiting import wait_until

ASK = {"seed": 1, "max_tokens": 8, "ignore_eos": True}


def bits(completion):
    return [[(it.id, it.logprob) for it in choice.tokens] for choice in completion.choices]


def folder_of(llm):
    return Path(llm.status().replicas[0].address.removeprefix("unix:")).parent


@contextmanager
def ctrl_c_after(event):
    """Raises where a signal would: in the main thread's wait for the event loop."""
    result = Future.result

    def interrupted(future, *timeout):
        if threading.current_thread() is not threading.main_thread():
            return result(future, *timeout)
        event.wait()
        raise KeyboardInterrupt

    with mock.patch.object(Future, "result", interrupted), pytest.raises(KeyboardInterrupt):
        yield


@pytest.fixture
def decoders(monkeypatch):
    """A weak reference to each model that is loaded."""
    made = []

    def noting(*arguments, **keywords):
        made.append(weakref.ref(decoder := Decoder(*arguments, **keywords)))
        return decoder

    monkeypatch.setattr(loading, "Decoder", noting)
    return made


@pytest.fixture
def new_threads():
    before = set(threading.enumerate())
    ours = re.compile("lockstep|engine|kernels|grammar|text")
    return lambda: [it for it in set(threading.enumerate()) - before if ours.search(it.name)]


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_it_frees_the_model_its_threads_and_its_socket(model, decoders, new_threads, ending):
    children = set(psutil.Process().children())
    llm = LLM(model, device="cpu", threads=2)
    llm.chat([{"role": "user", "content": "a"}], structured_outputs={"regex": "[ab]{3}"})
    folder, unread = folder_of(llm), llm.stream("a", n=3, ignore_eos=True).__enter__()
    if ending == "closed":
        llm.close()
        assert [it() for it in decoders] == [None]
        with pytest.raises(UnavailableError):
            llm.generate("a")
    del llm, unread
    wait_until(lambda: not new_threads())
    assert ([it() for it in decoders], folder.exists()) == ([None], False)
    assert set(psutil.Process().children()) <= children


def test_a_start_that_fails_late_keeps_nothing(model, decoders, new_threads):
    with pytest.raises(StartupError, match="over 8 GiB") as kept:
        LLM(model, device="cpu", threads=2, max_num_seqs=2**24, max_num_batched_tokens=2**24)
    wait_until(lambda: not new_threads())
    assert ([it() for it in decoders], bool(kept.tb)) == ([None], True)


def test_ctrl_c_cancels_a_call_and_the_next_works(llm, monkeypatch):
    expected, step, running = bits(llm.generate("a", **ASK)), Engine.step, Worker.running
    held, cancelled = threading.Event(), threading.Event()

    def held_step(engine):
        held.set()
        cancelled.wait()
        return step(engine)

    @contextmanager
    def noting_the_end(*arguments):
        try:
            with running(*arguments) as updates:
                yield updates
        finally:
            cancelled.set()

    monkeypatch.setattr(Worker, "running", noting_the_end)
    monkeypatch.setattr(Engine, "step", held_step)
    with ctrl_c_after(held):
        llm.generate("b", ignore_eos=True)
    wait_until(cancelled.is_set)
    assert bits(llm.generate("a", **ASK)) == expected


def test_ctrl_c_stops_the_loading(model, monkeypatch, new_threads):
    held, let_go, finished = threading.Event(), threading.Event(), []

    def held_decoder(*arguments, **keywords):
        held.set()
        let_go.wait()
        finished.append(Decoder(*arguments, **keywords))

    monkeypatch.setattr(loading, "Decoder", held_decoder)
    with ctrl_c_after(held):
        LLM(model, device="cpu", threads=2)
    let_go.set()
    wait_until(lambda: not new_threads())
    assert not finished


def test_two_at_once_inside_a_running_loop(llm, model):
    async def notebook_cell():
        with LLM(model, device="cpu", draft=model, speculate=3) as other:
            with other.stream("a", **ASK) as stream:
                assert bits(llm.generate("a", **ASK)) == bits(stream.collect())
            return other.info().draft_model

    assert asyncio.run(notebook_cell()) == str(model)
    llm.check_health()


def test_on_the_callers_own_loop(llm, model):
    async def main():
        async with local_client(Settings(str(model), device="cpu")) as client:
            return await client.generate(["a", "b"], **ASK)

    assert bits(asyncio.run(main())) == bits(llm.generate(["a", "b"], **ASK))


@pytest.mark.parametrize("name", ["long" * 40, "a b%41,?#é"])
def test_only_its_user_can_reach_it_whatever_tmpdir_is(model, tmp_path, monkeypatch, name):
    def ports():
        return {it.laddr for it in psutil.Process().net_connections() if it.status == "LISTEN"}

    (tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name))
    before = ports()
    with LLM(model, device="cpu", speculate="off") as llm:
        llm.check_health()
        assert (stat.S_IMODE(folder_of(llm).stat().st_mode), ports() - before) == (0o700, set())


def test_the_callers_torch_modes_change_no_bit(llm, model):
    expected = bits(llm.generate("a", **ASK))
    with (
        torch.inference_mode(),
        torch.autocast("cpu"),
        torch.device("meta"),
        LLM(model, device="cpu") as other,
    ):
        assert bits(other.generate("a", **ASK)) == expected


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_callers_default_dtype_changes_no_bit(model, quantize):
    def answer(default):
        torch.set_default_dtype(default)
        try:
            with LLM(model, device="cpu", quantize=quantize, draft=model, speculate=2) as llm:
                return bits(llm.generate(["a", "Hello world" * 9], **ASK))
        finally:
            torch.set_default_dtype(torch.float32)

    assert answer(torch.bfloat16) == answer(torch.float32)


def test_a_forked_process_is_refused_and_does_not_hang(llm, monkeypatch):
    monkeypatch.setattr(llm._loop, "_process", os.getppid())
    with pytest.raises(RuntimeError, match="after a fork"):
        llm.info()


def test_a_script_keeps_its_state_and_exits_without_closing(model):
    script = Path(__file__).with_name("host_script.py")
    ended = subprocess.run([sys.executable, script, model], capture_output=True, text=True)
    assert ended.returncode == 7, ended.stderr
    told = json.loads(ended.stdout)
    assert (told["imported"], told["changed"], Path(told["folder"]).exists()) == ([], {}, False)
