"""The runner behind `make gpu`, on stand-ins for its steps."""

import os
import sys

import psutil
import pytest

from tests.gpu import runner as module
from tests.gpu import steps
from tests.gpu.runner import GRACE_SECONDS, SKIPPED_STATUS, Runner, Step
from tests.support.waiting import wait_until


def script(name, code):
    return Step(name, (sys.executable, "-u", "-c", code))


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path / "report.md", tmp_path, dict(os.environ))


def outcomes(runner):
    return {name: run.outcome for name, run in runner.runs.items()}


def test_the_limits_add_up_to_under_nine_minutes():
    assert sum(steps.SECONDS.values()) + len(steps.SECONDS) * GRACE_SECONDS <= 9 * 60 - 5


def test_it_goes_on_after_a_failure_and_a_crash(runner, tmp_path):
    runner.run([script("fails", "1 / 0"), script("crashes", "import os; os.kill(0, 9)")], 60)
    runner.run([script("skips", f"exit({SKIPPED_STATUS})"), script("passes", "print(6 * 7)")], 60)
    assert list(outcomes(runner).values()) == ["FAILED (1)", "FAILED (-9)", "skipped", "passed"]
    report = (tmp_path / "report.md").read_text()
    assert "ZeroDivisionError" in report
    assert "\n42\n" in report


def test_the_report_is_written_while_a_step_runs(runner, tmp_path):
    reads = f"while '\\n42\\n' not in open({str(tmp_path / 'report.md')!r}).read(): time.sleep(0.1)"
    runner.run([script("reads", f"import time\ntime.sleep(0.5)\nprint(6 * 7)\n{reads}")], 60)
    assert outcomes(runner) == {"reads": "passed"}


def test_a_step_that_hangs_is_ended_with_its_children_and_the_next_runs(runner, monkeypatch):
    monkeypatch.setattr(module, "GRACE_SECONDS", 0.1)
    stubborn = Step("hangs", ("sh", "-c", "trap '' INT; sleep 600 & echo $!; wait"))
    runner.run([stubborn], 1)
    runner.run([script("next", "")], 60)
    assert outcomes(runner) == {"hangs": "OUT OF TIME", "next": "passed"}
    child = int(runner.runs["hangs"].output)
    wait_until(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie")
