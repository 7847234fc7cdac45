"""Sockets that close, services that come and go, and the process itself."""

import signal
import socket
import subprocess
import sys
import time

import pytest

from lockstep.errors import LockstepError
from tests.support.scripted_gateway import (
    CHAT,
    COMPLETIONS,
    HI,
    error_of,
    gateway_over,
    http_client,
)
from tests.support.scripted_stack import byte_ids, scripted_stack
from tests.support.stack import clean_environment, free_port
from tests.support.tokenizers import write_byte_level_tokenizer

GATEWAY = [sys.executable, "-m", "lockstep_gateway"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens_sent", [0, 2], ids=["queued", "running"])
def test_closing_the_socket_cancels_the_sequences(gateway, generator, stream, tokens_sent):
    """SGLang #20623."""
    generator.says, generator.pause_after = byte_ids("a"), tokens_sent
    with gateway.socket_with(CHAT, {"messages": HI, "n": 3, "stream": stream}) as connection:
        generator.wait_until(running=3)
        if stream and tokens_sent:
            assert connection.recv(15) == b"HTTP/1.1 200 OK"
    generator.wait_until(running=0, cancelled=3)


def test_a_client_that_does_not_read_holds_up_no_other(gateway, generator):
    generator.says = byte_ids("a")
    body = {"prompt": "Hi", "max_tokens": 8000, "logprobs": 20, "n": 2, "stream": True}
    with gateway.socket_with(COMPLETIONS, body) as connection:
        assert connection.recv(15) == b"HTTP/1.1 200 OK"
        assert gateway.choice(prompt="Hi", max_tokens=2)["text"] == "aa"


def test_a_failure_before_the_first_token_has_its_own_status(gateway, generator):
    generator.pause_after, generator.failure = 0, LockstepError("The engine failed.")
    with gateway.socket_with(CHAT, {"messages": HI, "stream": True}) as connection:
        generator.wait_until(running=1)
        generator.resume()
        assert connection.recv(12) == b"HTTP/1.1 500"


@pytest.mark.parametrize("service", ["tokenizer", "generator"])
def test_503_until_both_services_are_up(tmp_path, service):
    with scripted_stack(tmp_path, write_byte_level_tokenizer) as stack:
        stack.stop(service)
        with gateway_over(stack) as gateway:
            request = gateway.post(CHAT, {"messages": HI, "stream": True})
            for response in (gateway.http.get("/health"), gateway.http.get("/v1/models"), request):
                assert f"The {service} at" in error_of(response, 503)["message"]
            getattr(stack, f"start_{service}")()
            while gateway.http.get("/health").status_code != 200:
                time.sleep(0.05)
            assert gateway.choice(prompt="Hi", max_tokens=0)["finish_reason"] == "length"


def test_a_taken_port_is_one_sentence():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = subprocess.run(
            [*GATEWAY, f"--port={port}"], capture_output=True, text=True, env=clean_environment()
        )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith(
        f"lockstep gateway: Cannot listen on 127.0.0.1:{port}: the port is taken"
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_open_streams_with_an_error_event(stack, generator, number):
    generator.says, generator.pause_after = byte_ids("a"), 1
    port = free_port()
    flags = [f"--{name}={address}" for name, address in stack.addresses.items()]
    command = [*GATEWAY, f"--port={port}", "--log-level=debug", "--drain-seconds=0", *flags]
    body = {"prompt": "a private matter", "stream": True}
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=clean_environment())
    with process:
        try:
            assert "listening on" in process.stderr.readline()
            with http_client(port) as http, http.stream("POST", COMPLETIONS, json=body) as response:
                process.send_signal(number)
                *_, error, done, _ = response.read().decode().split("\n\n")
            log = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert ("service_unavailable" in error, done, process.returncode) == (True, "data: [DONE]", 0)
    assert "The server is shutting down, and this request outlasted --drain-seconds" in error
    assert "Traceback" not in log
    assert "private" not in log
    generator.wait_until(running=0, cancelled=1)
