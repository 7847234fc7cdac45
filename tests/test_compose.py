"""The Compose file against the settings and the Dockerfile, with no Docker engine."""

import re
from pathlib import Path

import pytest
import yaml

from lockstep.settings import (
    DEFAULT_DRAFT,
    DEFAULT_MODEL,
    parse_settings,
    settings_of,
    variable_name,
)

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


def test_only_the_gateway_is_published():
    published = {name: it["ports"] for name, it in SERVICES.items() if "ports" in it}
    assert published == {"gateway": [f"127.0.0.1:8000:{settings('gateway').port}"]}
