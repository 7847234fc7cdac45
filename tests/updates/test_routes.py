"""The routes that change weights or pause."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from tests.support.replicas import PROMPT
from tests.support.replies import samples
from tests.support.scripted_gateway import COMPLETIONS, error_of, gateway_over
from tests.support.waiting import wait_until

FROM_DISK, UPDATE = "/update_weights_from_disk", "/update_weights"
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
ROUTES = [("POST", path) for path in (FROM_DISK, UPDATE, LOAD, UNLOAD, "/pause", "/resume")]
ROUTES += [("POST", "/reset_prefix_cache"), ("GET", "/is_paused")]


@pytest.fixture
def gateway(replicas, only):
    with gateway_over(replicas, served_model_name="base") as gateway:
        yield gateway


def fingerprint(gateway, **body):
    return gateway.reply(COMPLETIONS, prompt=PROMPT, max_tokens=1, **body)["system_fingerprint"]


def is_paused(gateway):
    return gateway.http.get("/is_paused").json()["is_paused"]


def test_every_route_needs_the_flag_and_the_key_and_refuses_a_web_page(replicas, only):
    def messages(gateway, status, **headers):
        replies = [gateway.http.request(*route, headers=headers, json={}) for route in ROUTES]
        return {error_of(reply, status)["message"] for reply in replies}

    with gateway_over(replicas, allow_updates=False) as gateway:
        (message,) = messages(gateway, 403)
        assert "--allow-updates" in message
    with gateway_over(replicas, api_key="secret") as gateway:
        assert messages(gateway, 401) == {"The API key is missing or wrong."}
    with gateway_over(replicas) as gateway:
        own_origin = str(gateway.http.base_url)
        for header in (
            {"origin": "null"},
            {"origin": own_origin},
            {"sec-fetch-site": "cross-site"},
        ):
            (message,) = messages(gateway, 403, **header)
            assert "web page" in message
        assert not is_paused(gateway)
        only.restart(allow_updates=False)
        assert "--allow-updates" in error_of(gateway.http.post("/pause"), 403)["message"]


def test_sglangs_route(gateway, checkpoints, expected):
    reply = gateway.reply(FROM_DISK, model_path=str(checkpoints[1]), weight_version="step 1")
    assert reply.pop("message")
    assert reply == {
        "success": True,
        "num_paused_requests": 0,
        "system_fingerprint": expected[1].fingerprint,
        "weight_version": "step 1",
    }
    refused = gateway.post(FROM_DISK, {"model_path": "/absent", "keep_pause": True})
    assert error_of(refused)["param"] == "model_path"
    assert (refused.json()["success"], is_paused(gateway)) == (False, False)
    assert "/absent" in refused.json()["message"]

    gateway.reply(FROM_DISK, model_path=str(checkpoints[2]), abort_all_requests=True)
    assert fingerprint(gateway) == expected[2].fingerprint
    gateway.reply(FROM_DISK, model_path=str(checkpoints[3]), keep_pause=True)
    assert is_paused(gateway)


def test_prime_rls_steps_work_while_the_queue_is_full(replicas, only, checkpoints, expected):
    only.restart(max_waiting=1)
    with gateway_over(replicas) as gateway, ThreadPoolExecutor(1) as threads:
        http = gateway.http
        paused = http.post("/pause", params={"mode": "keep", "clear_cache": "false"})
        assert paused.json() == {"status": "paused"}
        try:
            held = threads.submit(fingerprint, gateway)
            waiting = "vllm:num_requests_waiting"
            wait_until(lambda: sum(samples(http.get("/metrics").text, waiting).values()))
            error_of(gateway.post(COMPLETIONS, {"prompt": PROMPT}), 429)
            assert is_paused(gateway)
            assert gateway.reply("/reset_prefix_cache") == {"success": True}
            reply = gateway.reply(UPDATE, weight_dir=str(checkpoints[1]))
        finally:
            assert http.post("/resume").json() == {"status": "resumed"}
        assert held.result() == expected[1].fingerprint
        assert reply == {"status": "ok", "system_fingerprint": expected[1].fingerprint}


def test_vllms_adapter_routes(gateway, adapters):
    body = {"lora_name": "a", "lora_path": str(adapters[0])}
    loaded = gateway.post(LOAD, body)
    assert loaded.text == "Success: LoRA adapter 'a' added successfully."
    assert loaded.headers["x-system-fingerprint"] == (first := fingerprint(gateway, model="a"))
    body["lora_path"] = str(adapters[1])
    assert "load_inplace" in error_of(gateway.post(LOAD, body))["message"]
    assert gateway.post(LOAD, body | {"load_inplace": True}).status_code == 200
    assert fingerprint(gateway, model="a") != first
    assert error_of(gateway.post(LOAD, body | {"lora_name": "base"}))["param"] == "lora_name"
    assert gateway.post(UNLOAD, body).text == "Success: LoRA adapter 'a' removed successfully."
    assert error_of(gateway.post(UNLOAD, body), 404)["param"] == "lora_name"


def test_a_wrong_body_names_its_field(gateway, checkpoints):
    folder = str(checkpoints[1])
    wrong = [
        (FROM_DISK, {}, "model_path"),
        (FROM_DISK, {"model_path": ""}, "model_path"),
        (FROM_DISK, {"model_path": "a\0b"}, "model_path"),
        (FROM_DISK, {"model_path": folder, "load_format": "pt"}, "load_format"),
        (UPDATE, {"weight_dir": None}, "weight_dir"),
        (UPDATE, {"weight_dir": "\ud800"}, "weight_dir"),
        (UPDATE, {"weight_dir": "é" * 1000}, "weight_dir"),
        (LOAD, {"lora_name": "a", "lora_path": folder}, "lora_path"),
        (LOAD, {"lora_name": "a\nb", "lora_path": folder}, "lora_name"),
        ("/pause", {"mode": "later"}, "mode"),
        ("/pause?mode=later", {}, "mode"),
        ("/pause?mode=keep", {"mode": "abort"}, "mode"),
    ]
    for path, body, param in wrong:
        assert error_of(gateway.post(path, body))["param"] == param, (path, body)
    assert not is_paused(gateway)


def test_a_replica_that_is_kept_out_shows_in_health_and_metrics(
    replicas, gateway, only, checkpoints
):
    with replicas.client() as trainer:
        trainer.update_weights(load_file(checkpoints[1] / "model.safetensors"))
    fingerprint(gateway)
    only.restart()
    wait_until(lambda: "came as tensors" in gateway.http.get("/health").text)
    assert (
        "came as tensors" in error_of(gateway.post(COMPLETIONS, {"prompt": "Hi"}), 503)["message"]
    )
    assert samples(gateway.http.get("/metrics").text, "lockstep:kept_out") == {(only.address,): 1}
