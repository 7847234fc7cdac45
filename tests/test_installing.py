"""Lockstep is installed from a clone. On PyPI, its import name belongs to other projects."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ("lockstep*", "*_svc", "gateway", "docs", "deploy", "benchmarks", "protos", ".ci")
BUILD_SCRIPTS = {"Dockerfile", "Makefile", ".ci"}  # These may name dependencies.
INSTALL = re.compile(r"\b(?:pip[3x]?|conda|uv tool|uv|poetry) +(?:install|add) +([^`\n;&|]*)")
OPTIONS_WITH_A_VALUE = ("-r", "--requirement", "-c", "--constraint", "--find-links", "--target")
EXTRA = re.compile(r"(?i)\blockstep[\w-]*\[[a-z, ]+\]")


def installs_by_name(text):
    """The places that tell a reader to install a package from an index."""
    found = EXTRA.findall(text)
    for command in INSTALL.finditer(text):
        words = [word.strip("'\"\\") for word in command[1].split()]
        for before, word in zip(["", *words], words, strict=False):
            if word and not word.startswith("-") and before not in OPTIONS_WITH_A_VALUE:
                # The first operand. A path or a variable is no name.
                found += [command[0]] if re.fullmatch(r"\w[^/]*", word) else []
                break
    return found


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pip install lockstep", True),
        ("run python -m pip install -U 'lockstep-serve'.", True),
        ("`uv add lockstep`", True),
        ("it comes with lockstep-serve[cuda]", True),
        ("pip install -r base.txt triton", True),
        ("in your clone, run pip install '.[generator]'.", False),
        ("pip install --editable . && pip install --requirement base.txt", False),
    ],
)
def test_the_search_finds_names_and_not_paths(text, expected):
    assert bool(installs_by_name(text)) == expected


def test_no_message_or_page_says_to_install_a_package_by_name():
    paths = [*ROOT.glob("*"), *(it for name in FOLDERS for it in ROOT.glob(f"{name}/**/*"))]
    found = [
        (str(path.relative_to(ROOT)), place)
        for path in paths
        if path.is_file() and path.suffix != ".pyc"
        for place in installs_by_name(path.read_text(errors="ignore"))
        if "lockstep" in place.lower() or not BUILD_SCRIPTS & {path.name, path.parent.name}
    ]
    assert (len(paths) > 200, found) == (True, [])


def command(*search_path):
    script = "import lockstep_command; lockstep_command.main()"
    return subprocess.run(
        [sys.executable, "-S", "-P", "-c", script, "--help"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, search_path))},
        capture_output=True,
        text=True,
    )


def test_the_command_runs_our_package():
    assert command(ROOT).stdout.startswith("usage: lockstep")


@pytest.mark.parametrize("file", ["lockstep/__init__.py", "lockstep.py"])
def test_a_namesake_that_hides_our_package_is_named_and_not_run(tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("print('a stranger')")
    result = command(tmp_path, ROOT)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"at {tmp_path / file} belongs to an unrelated project" in result.stderr


def test_a_namesake_that_took_our_files_with_it(tmp_path):
    shutil.copytree(ROOT / "lockstep_command", tmp_path / "lockstep_command")
    shutil.copytree(ROOT / "lockstep" / "cli", tmp_path / "lockstep" / "cli")
    assert "is missing, perhaps uninstalled along with an unrelated" in command(tmp_path).stderr
