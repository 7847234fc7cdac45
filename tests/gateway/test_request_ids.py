"""Every reply has an `x-request-id`, and the log has it too."""

import logging
import re

import openai
import pytest

from tests.support.scripted_gateway import CHAT, COMPLETIONS, HI, gateway_over
from tests.support.waiting import wait_until


@pytest.fixture
def line_with(caplog):
    caplog.set_level(logging.INFO, "lockstep_gateway")
    return lambda text: wait_until(lambda: [it for it in caplog.messages if text in it])[0]


def test_the_openai_package_reads_an_id_that_leads_to_the_generators_log(
    gateway, generator, line_with
):
    with openai.OpenAI(base_url=f"{gateway.http.base_url}/v1", api_key="none") as client:
        reply = client.chat.completions.create(model="scripted", messages=HI, max_tokens=1)
    line = line_with(reply._request_id)
    assert f"POST '{CHAT}' 200" in line
    assert line.endswith(generator.requests[0].request_id)


def test_every_kind_of_reply_has_its_own(stack, line_with):
    with gateway_over(stack, api_key="key") as gateway:
        responses = [gateway.post(COMPLETIONS, {})]
        gateway.http.headers["authorization"] = "Bearer key"
        responses += [
            gateway.post(COMPLETIONS, {"prompt": "Hi", "stream": True}),
            gateway.post(COMPLETIONS, {}),
            gateway.post("/tokenize", {"prompt": "Hi"}),
            gateway.http.get("/nothing"),
        ]
        ids = [it.headers["x-request-id"] for it in [*responses, gateway.http.get("/health")]]
    assert len(set(ids)) == 6
    for response, status in zip(responses, (401, 200, 400, 200, 404), strict=True):
        assert f"' {status} in" in line_with(response.headers["x-request-id"])


def test_a_callers_own_comes_back_and_stays_text(gateway, line_with):
    own = "mine': %s %(name)s \\n"
    response = gateway.http.get("/x%0Ay", headers={"x-request-id": own})
    assert response.headers["x-request-id"] == own
    assert line_with("mine").startswith(f"request {own!r}: GET '/x\\ny' 404")


@pytest.mark.parametrize("own", [b"a" * 201, "é".encode(), b"a\tb"])
def test_one_that_a_log_should_not_hold_is_replaced(gateway, own):
    response = gateway.http.get("/v1/models", headers={"x-request-id": own})
    assert re.fullmatch("req_[0-9a-f]{32}", response.headers["x-request-id"])
