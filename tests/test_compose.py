"""The Compose file against the settings and the Dockerfile, with no Docker engine."""

import re
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
import yaml

from lockstep.settings import (
    DEFAULT_DRAFT,
    DEFAULT_MODEL,
    parse_settings,
    settings_of,
    variable_name,
)
from tests.support.stack import LOCKSTEP, clean_environment, free_port
from tests.support.tokenizers import write_byte_level_tokenizer
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def variables(name):
    image = dict(re.findall(r"(LOCKSTEP_\w+)=(\S+)", DOCKERFILE))
    return image | SERVICES[name].get("environment", {})


def settings(name):
    command, *argv = SERVICES[name]["command"]
    assert command == name
    return parse_settings(command, argv, variables(name))


@pytest.mark.parametrize("name", ["tokenizer", "generator", "gateway"])
def test_a_service_takes_its_variables_and_is_checked_where_it_listens(name):
    known = {variable_name(setting.name) for setting in settings_of(name)}
    assert {it for it in variables(name) if it.startswith("LOCKSTEP_")} <= known
    assert settings(name).host == "0.0.0.0"
    assert f"127.0.0.1:{settings(name).port}" in SERVICES[name]["healthcheck"]["test"][-1]
    stage = DOCKERFILE.split(f" AS {SERVICES[name]['build']['target']}\n")[1].split("FROM ")[0]
    assert "USER 10001" in stage


def test_the_services_find_each_other_and_run_the_default_pair():
    tokenizer, generator, gateway = map(settings, ("tokenizer", "generator", "gateway"))
    assert gateway.tokenizer == f"tokenizer:{tokenizer.port}"
    assert gateway.generator == f"generator:{generator.port}"
    assert tokenizer.model == generator.model == DEFAULT_MODEL
    assert generator.draft == DEFAULT_DRAFT


def test_each_service_is_given_the_time_to_drain():
    for name, service in SERVICES.items():
        assert int(service["stop_grace_period"].removesuffix("s")) > settings(name).drain_seconds


def test_the_gpu_override_builds_an_image_with_a_compiler():
    override = yaml.safe_load((ROOT / "docker-compose.gpu.yml").read_text())["services"]
    generator = override["generator"]
    assert parse_settings("generator", ["m"], generator["environment"]).device == "cuda"
    (parent,) = re.findall(rf"FROM (\S+) AS {generator['build']['target']}\n", DOCKERFILE)
    assert " gcc " in DOCKERFILE.split(f" AS {parent}\n")[1].split("FROM ")[0]


def test_the_files_own_commands_and_health_checks_work_as_processes(tmp_path):
    """Only the models and the addresses are replaced."""
    from tests.support.models import write_model

    write_model(tmp_path, write_byte_level_tokenizer(tmp_path))
    ports = {name: free_port() for name in SERVICES}
    replacements = {DEFAULT_MODEL: str(tmp_path), DEFAULT_DRAFT: str(tmp_path)}
    for name, port in ports.items():
        for host in (name, "127.0.0.1"):
            replacements[f"{host}:{settings(name).port}"] = f"127.0.0.1:{port}"
    pattern = re.compile("|".join(map(re.escape, replacements)))

    def local(text):
        return pattern.sub(lambda found: replacements[found[0]], text)

    def is_healthy(name):
        _, _, *arguments = map(local, SERVICES[name]["healthcheck"]["test"])
        environment = clean_environment(no_proxy="127.0.0.1")
        return subprocess.run([sys.executable, *arguments], env=environment).returncode == 0

    def is_up():
        assert all(process.poll() is None for process in processes.values())
        with suppress(httpx.TransportError):
            return http.get("/health").status_code == 200

    shell, processes = {"LOCKSTEP_API_KEY": "sesame"}, {}
    url = f"http://127.0.0.1:{ports['gateway']}"
    with ExitStack() as running, httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        for name, service in SERVICES.items():
            given = {key: local(it or shell.get(key, "")) for key, it in variables(name).items()}
            given |= {"LOCKSTEP_HOST": "127.0.0.1", "LOCKSTEP_PORT": str(ports[name])}
            command = [*LOCKSTEP, *map(local, service["command"])]
            process = processes[name] = subprocess.Popen(command, env=clean_environment(**given))
            running.enter_context(process)
            running.callback(process.terminate)
        wait_until(is_up)
        assert all(map(is_healthy, SERVICES))
        assert http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 401
        http.headers["authorization"] = "Bearer sesame"
        assert http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 200


def test_only_the_gateway_is_published():
    published = {name: it["ports"] for name, it in SERVICES.items() if "ports" in it}
    assert published == {"gateway": [f"127.0.0.1:8000:{settings('gateway').port}"]}
