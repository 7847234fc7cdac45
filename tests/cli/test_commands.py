import subprocess
import sys
from pathlib import Path

import pytest

from lockstep.cli import main
from tests.support.stack import LOCKSTEP, clean_environment


def run(*command, **options):
    return subprocess.run(
        command, env=clean_environment(), capture_output=True, text=True, check=False, **options
    )


@pytest.mark.parametrize(
    "command",
    [[], ["serve"], ["tokenizer"], ["generator"], ["gateway"], ["check"], ["batch"], ["verify"]],
)
def test_help_imports_nothing_slow(command):
    result = run(sys.executable, "-X", "importtime", *LOCKSTEP[1:], *command, "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith(" ".join(["usage: lockstep", *command]))
    assert "lockstep.settings" in imported
    assert not imported & {"grpc", "huggingface_hub", "transformers", "torch", "fastapi", "httpx"}


@pytest.mark.parametrize(
    "argv",
    [[], ["frobnicate"], ["tokenizer"], ["gateway", "--draft", "x"], ["check"], ["check", "x"]],
)
def test_a_wrong_command_line_gets_the_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "usage: lockstep" in capsys.readouterr().err


def test_a_service_is_not_shadowed_by_the_working_directory(tmp_path):
    (tmp_path / "lockstep_tokenizer").mkdir()
    (tmp_path / "lockstep_tokenizer" / "__init__.py").write_text("raise SystemExit('shadowed')")
    result = run(Path(sys.executable).with_name("lockstep"), "tokenizer", ".", cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr == "lockstep tokenizer: The model '.' has no tokenizer.json.\n"


@pytest.mark.parametrize("command", ["generator", "serve"])
def test_without_the_extra_it_says_what_to_install(command):
    script = "import sys; sys.modules['torch'] = None; from lockstep.cli import main; main()"
    (sentence,) = run(sys.executable, "-c", script, command, ".").stderr.splitlines()
    assert "needs torch" in sentence
    assert "in your clone of Lockstep, run pip install '.[generator]'" in sentence
