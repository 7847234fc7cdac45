"""The manifests against the settings, with no cluster."""

from pathlib import Path

import pytest
import yaml

from lockstep.settings import DEFAULT_DRAFT, DEFAULT_MODEL, parse_settings

BASE = Path(__file__).parents[1] / "deploy" / "base"
KUSTOMIZATION = yaml.safe_load((BASE / "kustomization.yaml").read_text())
VARIABLES = dict(it.split("=") for it in KUSTOMIZATION["configMapGenerator"][0]["literals"])


def manifest(name, kind):
    documents = yaml.safe_load_all((BASE / f"{name}.yaml").read_text())
    return next(each for each in documents if each["kind"] == kind)


def pod(name):
    return manifest(name, "Deployment")["spec"]["template"]["spec"]


def settings(name):
    command, *argv = pod(name)["containers"][0]["args"]
    assert command == name
    return parse_settings(command, argv, VARIABLES)


@pytest.mark.parametrize("name", ["tokenizer", "generator", "gateway"])
def test_a_pod_is_reached_and_probed_where_it_listens_and_has_the_time_to_drain(name):
    (container,) = pod(name)["containers"]
    probes = [it for key, it in container.items() if key.endswith("Probe")]
    ports = [action["port"] for it in probes for action in it.values() if isinstance(action, dict)]
    ports.append(manifest(name, "Service")["spec"]["ports"][0]["port"])
    assert (len(ports) >= 3, set(ports)) == (True, {settings(name).port})
    assert pod(name)["terminationGracePeriodSeconds"] >= settings(name).drain_seconds + 10
    assert f"{name}.yaml" in KUSTOMIZATION["resources"]


@pytest.mark.parametrize("name", ["tokenizer", "generator"])
def test_the_gateway_finds_the_replicas_through_a_headless_service(name):
    service = manifest(name, "Service")
    assert service["spec"]["clusterIP"] == "None"
    address = f"{service['metadata']['name']}:{settings(name).port}"
    assert getattr(settings("gateway"), name) == address


def test_the_default_pair_runs_with_no_injected_variables():
    generator = settings("generator")
    assert (generator.model, generator.draft) == (DEFAULT_MODEL, DEFAULT_DRAFT)
    assert KUSTOMIZATION["patches"] == [{"path": "pods.yaml", "target": {"kind": "Deployment"}}]
    assert pod("pods")["enableServiceLinks"] is False
