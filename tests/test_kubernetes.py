"""The manifests against the settings, with no cluster."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from lockstep.settings import DEFAULT_DRAFT, DEFAULT_MODEL, parse_settings

ROOT = Path(__file__).parents[1]
BASE, GPU = ROOT / "deploy" / "base", ROOT / "deploy" / "gpu"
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


@pytest.mark.parametrize("name", ["tokenizer", "generator"])
def test_a_rollout_waits_longer_than_a_start_may_take(name):
    probe = pod(name)["containers"][0]["startupProbe"]
    deadline = manifest("pods", "Deployment")["spec"]["progressDeadlineSeconds"]
    assert deadline > probe["periodSeconds"] * probe["failureThreshold"]


def images(folder):
    return yaml.safe_load((folder / "kustomization.yaml").read_text())["images"]


def test_the_gpu_overlay_has_an_image_of_its_own_and_the_docs_build_each():
    patch = yaml.safe_load((GPU / "generator.yaml").read_text())
    (container,), (image,) = patch["spec"]["template"]["spec"]["containers"], images(GPU)
    assert container["image"] == image["name"] == "lockstep-generator-gpu"
    manual, dockerfile = ((ROOT / it).read_text() for it in ("docs/deployment.md", "Dockerfile"))
    for each in (*images(BASE), image):
        target = each["name"].removeprefix("lockstep-")
        assert f"--target {target} --tag REGISTRY/{each['name']}:{each['newTag']} ." in manual
        assert f" AS {target}\n" in dockerfile


def test_a_generator_on_several_gpus_has_a_rank_for_each():
    patch = yaml.safe_load((ROOT / "deploy" / "tensor-parallel" / "generator.yaml").read_text())
    (container,) = patch["spec"]["template"]["spec"]["containers"]
    variables = {it["name"]: it["value"] for it in container["env"]}
    ranks = parse_settings("generator", ["model"], variables).tensor_parallel_size
    assert ranks == container["resources"]["limits"]["nvidia.com/gpu"] > 1
    assert container["name"] == pod("generator")["containers"][0]["name"]


@pytest.mark.skipif(not shutil.which("kubectl"), reason="kubectl is not installed")
@pytest.mark.parametrize(
    ("folder", "generator"),
    [("base", "generator"), ("gpu", "generator-gpu"), ("tensor-parallel", "generator-gpu")],
)
def test_with_new_names_each_folder_deploys_its_own_images(tmp_path, folder, generator):
    deploy = shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    for path in deploy.glob("*/kustomization.yaml"):
        kustomization = yaml.safe_load(path.read_text())
        for image in kustomization.get("images", ()):
            image["newName"] = f"example.test/{image['name']}"
        path.write_text(yaml.safe_dump(kustomization))
    built = subprocess.check_output(["kubectl", "kustomize", deploy / folder], text=True)
    expected = [f"example.test/lockstep-{it}:0.1.0" for it in ("base", "base", generator)]
    assert sorted(re.findall(r"image: (\S+)", built)) == expected
    assert built.count("progressDeadlineSeconds: 2400") == 3
