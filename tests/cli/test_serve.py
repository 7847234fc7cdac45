import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from lockstep._service.children import Children
from lockstep.cli.serve import welcome
from lockstep.cli.supervisor import restart_delay
from lockstep.settings import Settings
from tests.support.hub import MockHub
from tests.support.stack import free_port, serve, starting
from tests.support.tokenizers import write_byte_level_tokenizer
from tests.support.waiting import wait_until

SERVICES = ("tokenizer", "generator", "gateway")
STAND_IN = Path(__file__).with_name("stand_in.py")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def record(folder, service):
    wait_until((folder / f"{service}.json").exists)
    return json.loads((folder / f"{service}.json").read_text())


def descendants(folder, process):
    for service in SERVICES:
        record(folder, service)
    found = psutil.Process(process.pid).children(recursive=True)
    assert len(found) == 5  # The services, the watchdog, and the stand-in generator's child.
    return found


def pasted(message):
    """The words that a shell gives curl."""
    return shlex.split(message[message.index("curl") :])


@pytest.fixture
def stand_ins(tmp_path):
    """Options for `serve`, under which it starts stand-ins for the services."""
    for service in SERVICES:
        shutil.copy(STAND_IN, tmp_path / f"lockstep_{service}.py")
    return {"env": {"PYTHONPATH": str(tmp_path)}, "stderr": subprocess.PIPE}


def test_each_service_gets_its_own_settings(tmp_path, stand_ins):
    (tmp_path / "loaded").touch()
    port = free_port()
    stand_ins["env"] |= {
        "LOCKSTEP_HOST": "localhost",
        "LOCKSTEP_PORT": "tcp://overridden",
        "LOCKSTEP_GENERATOR": "ignored:1",
        "LOCKSTEP_THREADS": "3",
        "LOCKSTEP_DRAFT": "overridden",
    }
    flags = ["--draft=", "--speculate=4", "--no-prefix-cache", "--chat-template=-{{ 'a b' }}\n"]
    with serve(tmp_path, *flags, "--tokenizer-port", port, **stand_ins) as stack:
        tokenizer, generator, gateway = (record(tmp_path, service) for service in SERVICES)
    assert stack.url == f"http://localhost:{gateway['port']}"
    assert stack.tokenizer == gateway["tokenizer"] == f"127.0.0.1:{port}"
    assert stack.generator == gateway["generator"] == f"127.0.0.1:{generator['port']}"
    assert (tokenizer["host"], tokenizer["port"], generator["host"]) == (
        "127.0.0.1",
        port,
        "127.0.0.1",
    )
    assert tokenizer["chat_template"] == "-{{ 'a b' }}\n"
    assert not tokenizer["trust_message_tokens"]
    expected = {"draft": None, "speculate": 4, "threads": 3, "no_prefix_cache": True}
    assert {name: generator[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("number", "loaded"),
    [
        (signal.SIGINT, True),
        (signal.SIGTERM, True),
        (signal.SIGTERM, False),
        (signal.SIGHUP, False),
    ],
)
def test_a_signal_stops_everything(tmp_path, stand_ins, number, loaded):
    if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip("under nohup, serve ignores SIGHUP as well")
    with starting(tmp_path, **stand_ins) as process:
        family = descendants(tmp_path, process)
        wait_until((tmp_path / "asked").exists)
        process.stdout.readline()
        if loaded:
            (tmp_path / "loaded").touch()
            assert "ready at" in process.stdout.readline()
        process.send_signal(number)
        output, log = process.communicate()
    assert process.returncode == 0
    assert "ready at" not in output
    assert all(f"{name} was asked to stop" in log for name in SERVICES)
    assert "Traceback" not in log
    wait_until(lambda: all(map(is_gone, family)))


def test_nothing_survives_a_killed_supervisor_not_even_a_stopped_child(tmp_path, stand_ins):
    with starting(tmp_path, **stand_ins) as process:
        family = descendants(tmp_path, process)
        os.kill(record(tmp_path, "generator")["pid"], signal.SIGSTOP)
        process.kill()
        wait_until(lambda: all(map(is_gone, family)))


def test_a_child_that_ignores_the_request_is_killed(tmp_path):
    script = 'trap "" TERM; touch "$0"; exec sleep 300'
    with Children(grace_seconds=0.1) as children:
        children.start("child", ["sh", "-c", script, str(tmp_path / "deaf")], os.environ)
        wait_until((tmp_path / "deaf").exists)
    assert "child was ended by signal 9" in children.ended("child")


@pytest.mark.parametrize(
    ("service", "number", "words"),
    [
        ("tokenizer", signal.SIGKILL, "The tokenizer was ended by signal 9"),
        ("generator", signal.SIGTERM, "The generator exited with status 1"),
    ],
)
def test_a_service_that_ends_while_starting_stops_the_rest(
    tmp_path, stand_ins, service, number, words
):
    with starting(tmp_path, **stand_ins) as process:
        family = descendants(tmp_path, process)
        os.kill(record(tmp_path, service)["pid"], number)
        _, log = process.communicate()
    assert process.returncode == 1
    assert words in log.splitlines()[-1]
    wait_until(lambda: all(map(is_gone, family)))


def test_replicas_get_ports_of_their_own_and_the_key_is_on_no_command_line(tmp_path, stand_ins):
    (tmp_path / "loaded").touch()
    with serve(tmp_path, "--replicas=2", "--api-key=sesame", **stand_ins) as stack:
        gateway = record(tmp_path, "gateway")
        commands = [it.cmdline() for it in psutil.Process(stack.process.pid).children()]
        stack.process.terminate()
        output, log = stack.process.stdout.read(), stack.process.stderr.read()
    assert (gateway["tokenizer"], gateway["generator"]) == (stack.tokenizer, stack.generator)
    assert len({*stack.tokenizer.split(","), *stack.generator.split(",")}) == 4
    assert gateway["api_key"] == record(tmp_path, "generator")["api_key"] == "sesame"
    assert len(commands) == 6
    assert "sesame" not in f"{commands} {output} {log}"
    assert "Bearer $LOCKSTEP_API_KEY" in output
    assert log.index("gateway was asked to stop") < log.index("generator was asked to stop")


def test_each_generator_is_started_on_its_own_gpu(tmp_path, stand_ins):
    (tmp_path / "loaded").touch()
    package = tmp_path / "lockstep_generator"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "__main__.py").write_text(f"__file__ = {str(package)!r}\n{STAND_IN.read_text()}")
    (package / "kernels.py").write_text("print(0, 2)")
    with serve(tmp_path, "--replicas=2", **stand_ins) as stack:
        children = [it.environ() for it in psutil.Process(stack.process.pid).children()]
    placed = [(it.get("LOCKSTEP_DEVICE"), it.get("LOCKSTEP_REPLICAS")) for it in children]
    assert sorted(it for it in placed if it[0]) == [("cuda:0", "1"), ("cuda:2", "1")]


def test_a_part_that_dies_or_hangs_is_restarted_on_its_port(tmp_path, stand_ins):
    (tmp_path / "loaded").touch()
    with serve(tmp_path, "--hang-seconds=1", "--drain-seconds=0", **stand_ins):
        first = {service: record(tmp_path, service) for service in SERVICES}
        numbers = (signal.SIGTERM, signal.SIGSTOP, signal.SIGKILL)
        for service, number in zip(SERVICES, numbers, strict=True):
            os.kill(first[service]["pid"], number)
        wait_until(lambda: all(record(tmp_path, it)["pid"] != first[it]["pid"] for it in SERVICES))
        assert all(record(tmp_path, it)["port"] == first[it]["port"] for it in SERVICES)
        assert not psutil.pid_exists(first["generator"]["pid"])


def test_a_restarted_replica_keeps_its_commits_when_main_has_moved(tmp_path, stand_ins):
    (tmp_path / "loaded").touch()
    with MockHub() as mock:
        model, draft = (mock.push(f"owner/{it}", {"config.json": it}) for it in ("model", "draft"))
        stand_ins["env"] |= mock.environment(tmp_path / "cache")
        with serve("owner/model", "--draft=owner/draft", **stand_ins):
            mock.push("owner/model", {"config.json": "another"})
            os.kill(first := record(tmp_path, "generator")["pid"], signal.SIGKILL)
            wait_until(lambda: record(tmp_path, "generator")["pid"] != first)
    generator = record(tmp_path, "generator")
    assert (generator["revision"], generator["draft_revision"]) == (model, draft)
    assert record(tmp_path, "tokenizer")["revision"] == model


def test_restarts_back_off_until_a_part_has_run_steadily():
    delays = [0.0]
    for ran_for in [1] * 8 + [600]:
        delays.append(restart_delay(delays[-1], ran_for))
    assert delays[1:] == [0.5, 1, 2, 4, 8, 16, 30, 30, 0.5]


def refusal(*args, **options):
    with starting(*args, **options) as process:
        output, log = process.communicate()
    assert (process.returncode, output) == (1, "")
    (sentence,) = log.splitlines()
    return sentence


@pytest.mark.parametrize("flag", ["--port", "--generator-port"])
def test_a_taken_port_is_reported_before_anything_starts(tmp_path, stand_ins, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        sentence = refusal(tmp_path, flag, port, **stand_ins)
    assert f"127.0.0.1:{port} (Address already in use)" in sentence
    assert flag in sentence


def test_a_missing_model_or_draft_is_one_sentence(tmp_path, stand_ins):
    assert "'./no/such/model'" in refusal("./no/such/model", **stand_ins)
    assert "'./no/such/draft'" in refusal(tmp_path, "--draft=./no/such/draft", **stand_ins)


def test_the_request_to_paste_survives_the_shell(tmp_path):
    name = 'it\'s $HOME `id` "q"'
    words = pasted(welcome(Settings(model="m", served_model_name=name, host="::"), tmp_path))
    assert words[1] == "http://[::1]:8000/v1/completions"
    assert json.loads(words[-1])["model"] == name


def test_the_real_services_answer_the_request_to_paste(tmp_path):
    from tests.support.models import write_model

    write_model(tmp_path, vocab_size=write_byte_level_tokenizer(tmp_path), seed=0)
    with serve(tmp_path) as stack:
        family = psutil.Process(stack.process.pid).children(recursive=True)
        _, url, *_, body = pasted("".join(stack.process.stdout.readline() for _ in range(4)))
        reply = httpx.post(url, content=body, trust_env=False, timeout=60)
    assert reply.status_code == 200
    assert reply.json()["choices"][0]["message"]["role"] == "assistant"
    assert stack.process.returncode == 0
    assert all(map(is_gone, family))
