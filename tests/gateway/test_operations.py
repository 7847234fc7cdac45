"""Metrics, deadlines, slow readers and draining."""

import signal
import socket
import subprocess
import sys

import psutil
import pytest

from lockstep.v1 import generator_pb2 as pb
from tests.support.replies import essence, joined, samples
from tests.support.scripted_gateway import COMPLETIONS, error_of, gateway_over, http_client
from tests.support.scripted_stack import byte_ids
from tests.support.stack import clean_environment, free_port
from tests.support.waiting import wait_until

STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def test_metrics_show_the_generators_counts_under_vllms_names(stack, generator):
    generator.load = pb.Load(running_sequences=2, waiting_sequences=3, used_pages=1, total_pages=8)
    generator.totals = pb.Totals(
        prompt_tokens=50, cached_tokens=16, generated_tokens=9, drafts=4, guesses=7, kept_guesses=5
    )
    expected = {
        "vllm:num_requests_running": 2,
        "vllm:num_requests_waiting": 3,
        "vllm:kv_cache_usage_perc": 0.125,
        "vllm:prefix_cache_queries_total": 50,
        "vllm:prefix_cache_hits_total": 16,
        "vllm:generation_tokens_total": 9,
        "vllm:spec_decode_num_drafts_total": 4,
        "vllm:spec_decode_num_draft_tokens_total": 7,
        "vllm:spec_decode_num_accepted_tokens_total": 5,
    }
    name = 'a "name"\nwith\\all this'
    with gateway_over(stack, served_model_name=name) as gateway:
        assert gateway.http.get("/health").status_code == 200
        page = gateway.http.get("/metrics").text
    labels = stack.addresses["generator"], name
    assert {it: samples(page, it)[labels] for it in expected} == expected


def test_metrics_count_choices_requests_and_resumes(stack, generator):
    generator.says, generator.breaks_after = byte_ids("a"), 3
    with gateway_over(stack, max_resumes=99) as gateway:
        gateway.reply(COMPLETIONS, prompt="Hi", max_tokens=1, n=3)
        gateway.chunks(COMPLETIONS, prompt="Hi", max_tokens=5)
        error_of(gateway.post(COMPLETIONS, {"prompt": [99999]}))
        error_of(gateway.post(COMPLETIONS, "no object"))
        page = gateway.http.get("/metrics").text
    assert samples(page, "vllm:time_to_first_token_seconds_count") == {("scripted",): 4}
    assert samples(page, "vllm:request_time_per_output_token_seconds_count") == {("scripted",): 1}
    assert samples(page, "lockstep:requests_total") == {("200",): 2, ("400",): 2}
    resumes = {("generator",): len(generator.requests) - 5, ("tokenizer",): 0}
    assert samples(page, "lockstep:resumes_total") == resumes


def test_a_request_past_its_deadline_is_a_504_and_frees_its_sequences(stack, generator):
    generator.pause_after = 0
    with gateway_over(stack, max_request_seconds=1) as gateway:
        response = gateway.post(COMPLETIONS, {"prompt": "Hi", "stream": True})
    assert error_of(response, 504)["code"] == "deadline_exceeded"
    generator.wait_until(running=0)


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux")
def test_a_caller_who_stops_reading_is_cut_off(stack, generator):
    generator.says, generator.pause_after = byte_ids("a"), 3000
    generator.message_sizes = lambda: iter(lambda: 100, None)
    body = {"prompt": "Hi", "max_tokens": 8000, "logprobs": 20, "stream": True}
    with (
        gateway_over(stack, max_unread_seconds=1) as gateway,
        gateway.socket_with(COMPLETIONS, body),
    ):
        generator.wait_until(running=0, cancelled=1)


def test_sigterm_lets_open_streams_finish_and_refuses_the_rest(stack, generator, gateway):
    body = {"prompt": "Hi", "seed": 1, "ignore_eos": True}
    undisturbed = essence(gateway.reply(COMPLETIONS, **body))
    generator.says, generator.pause_after, port = None, 8, free_port()
    flags = [f"--{name}={address}" for name, address in stack.addresses.items()]
    command = [sys.executable, "-m", "lockstep.cli", "gateway", f"--port={port}", *flags]
    command += ["--drain-seconds=600", "--api-key=sesame"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=clean_environment())
    with process, http_client(port) as http:
        try:
            assert "listening on" in process.stderr.readline()
            assert "sesame" not in " ".join(psutil.Process(process.pid).cmdline())
            http.headers["authorization"] = "Bearer sesame"
            with http.stream("POST", COMPLETIONS, json=body | STREAM) as response:
                process.send_signal(signal.SIGTERM)
                wait_until(lambda: http.get("/health").status_code == 503)
                assert error_of(http.post(COMPLETIONS, json=body), 503)
                generator.resume()
                assert joined(response.iter_lines()) == undisturbed
            assert process.wait(60) == 0
        finally:
            process.kill()
