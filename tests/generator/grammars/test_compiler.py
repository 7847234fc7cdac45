"""Compilations take turns, and only a verdict on the constraint itself is remembered."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import CancelledError

import pytest
from tokenizers import Tokenizer

from lockstep.errors import InvalidRequestError, OverloadedError
from lockstep_generator.data.request import Request
from lockstep_generator.grammars import compiler as compiling
from lockstep_generator.grammars import trial
from tests.support.grammars import compiler_of, constraint, start, takes
from tests.support.tokenizers import write_byte_level_tokenizer

A, B = 3 + ord("a"), 3 + ord("b")


@pytest.fixture
def compiler(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    return compiler_of(Tokenizer.from_file(f"{tmp_path}/tokenizer.json"))


class Trials:
    """Stands in for the child process. A trial ends when the test lets it."""

    def __init__(self, compiler):
        self._compiler, self.begun, self.stopped = compiler, [], []
        self.permits = threading.Semaphore(0)

    def __call__(self, constraint, _size, _names, abandoned):
        self.begun.append(constraint.text)
        while not self.permits.acquire(timeout=0.005):
            if abandoned.is_set():
                self.stopped.append(constraint.text)
                raise CancelledError
        return trial.Verdict(f"start: /{constraint.text}/")

    def ask(self, regex, request_id=""):
        request = Request((5,), request_id=request_id)
        return asyncio.create_task(
            self._compiler.compile_async(constraint("regex", regex), request)
        )


@pytest.fixture
def trials(compiler, monkeypatch):
    monkeypatch.setattr(compiling, "try_constraint", trials := Trials(compiler))
    return trials


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def test_a_cached_constraint_does_not_wait_behind_new_ones(trials):
    async def main():
        trials.permits.release()
        await trials.ask("a")
        new = [trials.ask(f"b{{{count}}}", f"request {count}") for count in range(16)]
        await until(lambda: len(trials.begun) == 3)
        assert takes(await asyncio.wait_for(trials.ask("a", "request 0"), 60), [A])
        assert len(trials.begun) == 3
        trials.permits.release(16)
        await asyncio.gather(*new)

    asyncio.run(main())


def test_requests_take_turns_and_a_constraint_is_compiled_once(trials):
    async def main():
        asked = [trials.ask(f"{name}{at}", name) for name in "xy" for at in range(8)]
        asked += [trials.ask("late", name) for name in ("z", "z", "z", "other")]
        await until(lambda: len(trials.begun) == 2)
        trials.permits.release()
        await until(lambda: len(trials.begun) == 3)
        assert sorted(trials.begun) == ["late", "x0", "y0"]
        trials.permits.release(16)
        await asyncio.gather(*asked)
        assert len(trials.begun) == 17

    asyncio.run(main())


def test_what_is_abandoned_stops_or_never_starts(trials):
    async def main():
        left = [trials.ask(name) for name in "abcde"]
        staying = trials.ask("a")
        await until(lambda: len(trials.begun) == 2)
        for task in left[2:]:
            task.cancel()
        await asyncio.wait(left[2:])
        for task in left[:2]:
            task.cancel()
        await until(lambda: len(trials.stopped) == 2)
        trials.permits.release()
        assert takes(await staying, [A])
        assert sorted(trials.begun) == ["a", "a", "b"]

    asyncio.run(main())


@pytest.fixture
def children(monkeypatch):
    """Each child in turn gets the next signal of `signals`, before it has read anything."""

    class Signalled(subprocess.Popen):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            Signalled.started.append(self)
            if Signalled.signals:
                os.kill(self.pid, getattr(signal, Signalled.signals.pop(0)))

    Signalled.signals, Signalled.started = [], []
    monkeypatch.setattr(trial.subprocess, "Popen", Signalled)
    return Signalled


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGSEGV"])
def test_a_child_that_is_killed_once_costs_no_request(compiler, children, name):
    children.signals += [name]
    assert takes(start(compiler, "regex", "a"), [A])


@pytest.mark.parametrize("signals", [["SIGKILL", "SIGKILL"], ["SIGSTOP"]])
def test_a_fault_of_the_machine_is_not_remembered(compiler, children, monkeypatch, signals):
    children.signals += signals
    text = 'start: "a"\n// ' + "More than a pipe holds. " * 4000
    with monkeypatch.context() as patch:
        if "SIGSTOP" in signals:
            patch.setattr(trial, "_WALL_SECONDS", 0.2)
        with pytest.raises(OverloadedError, match="try again"):
            start(compiler, "grammar", text)
    assert all(child.returncode for child in children.started)
    assert takes(start(compiler, "grammar", text), [A])


def test_a_refusal_is_remembered(compiler, children):
    for _ in range(2):
        with pytest.raises(InvalidRequestError, match="unclosed group"):
            start(compiler, "regex", "(")
    assert len(children.started) == 1


def test_an_abandoned_child_is_killed(children):
    children.signals += ["SIGSTOP"]
    (abandoned := threading.Event()).set()
    with pytest.raises(CancelledError):
        trial.try_constraint(constraint("regex", "a"), 10, {}, abandoned)
    assert [child.returncode for child in children.started] == [-signal.SIGKILL]


def test_one_sequence_at_llguidances_limits_fails_no_other(compiler):
    """Copies of a matcher share their lexer, and so its errors."""
    text = 'start: "a" /a+/ | /b{5}(.*b.{0,50}){100}/'
    running, failing = (start(compiler, "grammar", text) for _ in range(2))
    with pytest.raises(InvalidRequestError, match="lexer"):
        takes(failing, [B] * 300)
    assert takes(running, [A, A])
    assert takes(start(compiler, "grammar", text), [A, A])


def test_without_llguidance_a_constraint_is_refused_by_name():
    program = """
import sys
sys.modules["llguidance"] = None
from lockstep_generator.data.request import Constraint, Request
from lockstep_generator.grammars.compiler import GrammarCompiler
GrammarCompiler("{}", 10, [2], 100).compile(Constraint("regex", "a"), Request((5,)))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.endswith("the generator was installed without llguidance.\n")
