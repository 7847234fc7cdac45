"""Prints the machine, its GPU, and the version of each package that Lockstep depends on."""

import os
import platform
import re
import shutil
import subprocess
import tomllib
from importlib import metadata
from pathlib import Path

NO_GPU = "GPU: none"


def read_project() -> dict:
    return tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))[
        "project"
    ]


def dependencies(*extras: str) -> dict[str, str | None]:
    """Each one's installed version. Floors are not checked: the machine has what it has."""
    project = read_project()
    lists = project["dependencies"], *(project["optional-dependencies"][it] for it in extras)
    names = {re.match(r"[\w.-]+", requirement)[0] for each in lists for requirement in each}
    return {name: _version(name) for name in sorted(names)}


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    print(f"Python {platform.python_version()} on {platform.platform()}, {cores} cores")
    found = dependencies("generator", "cuda") | {it: _version(it) for it in ("pytest", "vllm")}
    for name, version in found.items():
        print(f"{name}: {version or 'not installed'}")
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,driver_version,memory.used,memory.total,clocks.max.sm"
        subprocess.run(["nvidia-smi", query, "--format=csv"], check=False)

    import torch

    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        chip = f"sm{gpu.major}{gpu.minor} with {gpu.multi_processor_count} SMs"
        print(f"GPU: {gpu.name}, {chip}, CUDA {torch.version.cuda}")
    else:
        why = "torch finds none" if torch.version.cuda else "this build of torch has no CUDA"
        print(f"{NO_GPU}, as {why}")


if __name__ == "__main__":
    main()
