"""Runs steps within time limits, goes on after a failure, and keeps one report up to date.

It imports only the standard library, so that a broken package fails a step and not the report.
"""

import os
import shlex
import signal
import subprocess
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

SKIPPED_STATUS = 77  # As in Automake: the step cannot run here, and has printed why.
GRACE_SECONDS = 3  # Between SIGINT, at which pytest prints what has failed so far, and SIGKILL.
_POLL_SECONDS = 0.25
_MOST_OUTPUT = 2**19  # Characters of one step's output that the report keeps.
_MOST_COMMAND = 500


@dataclass(frozen=True)
class Step:
    name: str
    command: tuple[str, ...]
    markdown: bool = False  # Whether its output goes into the report with no code fence.


class Run:
    """One step's process, in a group of its own so that its children end with it."""

    def __init__(self, step: Step, log: Path, environment: dict[str, str]) -> None:
        self.step, self.outcome, self.seconds = step, "running", 0.0
        self._log, self._started, self._late = log, time.monotonic(), False
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                step.command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )

    @property
    def output(self) -> str:
        text = self._log.read_text("utf-8", errors="replace").strip()
        if len(text) > _MOST_OUTPUT:
            return f"{text[: _MOST_OUTPUT // 2]}\n[...]\n{text[-_MOST_OUTPUT // 2 :]}"
        return text

    def poll(self, deadline: float) -> None:
        now, status = time.monotonic(), self._process.poll()
        self.seconds = now - self._started
        if status is not None or now > deadline + GRACE_SECONDS:
            by_status = {0: "passed", SKIPPED_STATUS: "skipped"}.get(status, f"FAILED ({status})")
            self.end("OUT OF TIME" if self._late or status is None else by_status)
        elif now > deadline and not self._late:
            self._late = True
            self._signal(signal.SIGINT)

    def end(self, outcome: str) -> None:
        """Does not wait: a process that hangs in the GPU's driver may outlive SIGKILL."""
        self.outcome = outcome
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


class Runner:
    def __init__(self, report: Path, logs: Path, environment: dict[str, str]) -> None:
        self.environment, self.remark = environment, ""
        self.runs: dict[str, Run] = {}
        self._report, self._logs, self._deadline = report, logs, time.monotonic()

    def run(self, steps: list[Step], seconds: float) -> None:
        """Run the steps side by side, within these seconds and those that earlier steps left."""
        self._deadline += seconds
        running = [Run(it, self._logs / f"{it.name}.log", self.environment) for it in steps]
        self.runs |= {it.step.name: it for it in running}
        try:
            while running:
                self._write()
                time.sleep(_POLL_SECONDS)
                for run in [*running]:
                    run.poll(self._deadline)
                    if run.outcome != "running":
                        running.remove(run)
                        print(_section(run), flush=True)
        finally:
            for run in running:
                run.end("INTERRUPTED")
            self._write()

    def summary(self) -> str:
        rows = [f"| {name} | {it.outcome} | {it.seconds:.0f} |" for name, it in self.runs.items()]
        return "\n".join([self.remark, "", "| step | outcome | seconds |", "|---|---|---|", *rows])

    def _write(self) -> None:
        """In one rename, so that whatever ends this process leaves a whole report."""
        parts = "# make gpu", self.summary(), *map(_section, self.runs.values())
        partial = self._report.with_suffix(".partial")
        partial.write_text("\n\n".join(parts), "utf-8")
        partial.replace(self._report)


def _section(run: Run) -> str:
    if (output := run.output) and not run.step.markdown:
        output = f"````\n{output}\n````"
    command = textwrap.shorten(shlex.join(["python", *run.step.command[1:]]), _MOST_COMMAND)
    return f"## {run.step.name}: {run.outcome}\n\n`{command}`\n\n{output}\n"
