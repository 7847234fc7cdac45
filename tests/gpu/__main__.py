"""Everything that needs a GPU, in under 9 minutes, on this Python as it is. See docs/cuda.md.

With no GPU it rehearses every step on Triton's interpreter, at toy shapes.
"""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from tests.gpu import steps
from tests.gpu.runner import Runner
from tests.gpu.versions import NO_GPU, read_project

ROOT = Path(__file__).parents[2]
SOURCES = ROOT, ROOT / "generator_svc", ROOT / "tokenizer_svc", ROOT / "gateway"
REHEARSAL = (
    "**A rehearsal.** There is no GPU, so the kernels ran on Triton's interpreter at toy shapes. "
    "The times mean nothing."
)


def parse_options() -> argparse.Namespace:
    names = [step.name for stage in steps.stages(on_gpu=True).values() for step in stage]
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    add = parser.add_argument
    add("--report", type=Path, default=Path("gpu-report"), help="the folder for report.md")
    add("--wheels", type=Path, default=Path(".whl"), help="a folder of wheels to use, if it exists")
    add("--steps", nargs="*", choices=names, help="only these, and none may be skipped")
    options = parser.parse_args()
    options.report, options.wheels = options.report.absolute(), options.wheels.absolute()
    try:
        options.report.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--report {options.report} cannot be a folder ({error.strerror})")
    return options


def environment(site: Path) -> dict[str, str]:
    inherited = filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep))
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (*SOURCES, site, *inherited))),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",  # There is a process for each core.
        "TRITON_INTERPRET": "0",
    }


def write_metadata(site: Path) -> None:
    """The package is not installed, and the gateway looks its version up."""
    name, version = (read_project()[key] for key in ("name", "version"))
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def run_steps(runner: Runner, options: argparse.Namespace, site: Path) -> None:
    wheels = sorted(options.wheels.glob("[!.]*.whl"))
    runner.run([steps.unpack(wheels, site)] if wheels else [], steps.SECONDS["wheels"])
    runner.run([steps.VERSIONS], steps.SECONDS["versions"])
    on_gpu = NO_GPU not in runner.runs["versions"].output
    if not on_gpu:
        runner.remark, runner.environment["TRITON_INTERPRET"] = REHEARSAL, "1"
    for name, stage in steps.stages(on_gpu).items():
        wanted = [it for it in stage if not options.steps or it.name in options.steps]
        runner.run(wanted, steps.SECONDS[name] * (1 if on_gpu else steps.REHEARSAL_SLOWDOWN))


def main() -> None:
    options = parse_options()
    os.chdir(ROOT)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _frame: sys.exit(128 + number))
    report = options.report / "report.md"
    with tempfile.TemporaryDirectory(prefix="lockstep-gpu-", ignore_cleanup_errors=True) as scratch:
        site = Path(scratch, "site")
        write_metadata(site)
        runner = Runner(report, Path(scratch), environment(site))
        run_steps(runner, options, site)
    print(f"{runner.summary()}\n\nThe report is {report}")
    fine = {"passed"} if options.steps else {"passed", "skipped"}
    sys.exit(any(run.outcome not in fine for run in runner.runs.values()))


if __name__ == "__main__":
    main()
