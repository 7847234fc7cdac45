"""A run carries on from what it wrote, never spoils other results, and stores no passing fault."""

import asyncio
import itertools
import tracemalloc

import httpx
import pytest

from lockstep._service.startup import StartupError
from lockstep.batch.ordering import run_in_order
from lockstep.batch.requests import reading_requests
from lockstep.batch.results import writing_results
from lockstep.batch.server import Served, Server
from lockstep.errors import LockstepError, OverloadedError, UnavailableError
from lockstep.settings import Settings
from tests.support.batches import Job, jsonl, request
from tests.support.stack import free_port

LINES = [request("a"), b"broken", request("b", seed=2), request("c", seed=3)]


@pytest.fixture
def whole(job):
    job.run(LINES)
    return job.output.read_bytes()


def refused(job, words, *flags):
    before = job.output.read_bytes()
    ended = job.batch(*flags)
    assert ended.status == 1
    assert words in ended.said
    assert job.output.read_bytes() == before


def test_it_carries_on_from_wherever_the_file_was_cut(job, whole, generator):
    first = whole.index(b"\n") + 1
    for kept in (1, 30, first - 2, first - 1, first, first + 60, len(whole) - 1, len(whole)):
        job.output.write_bytes(whole[:kept])
        generator.requests.clear()
        assert job.batch().status == 0
        assert job.output.read_bytes() == whole
        assert any(it.sampling.seed == 1 for it in generator.requests) == (kept < first - 1)
    job.output.write_bytes(whole[:first] + bytes(100))
    assert job.batch().status == 0
    assert job.output.read_bytes() == whole


@pytest.mark.parametrize(
    "lines", [[request("z")], [*LINES[:3], request("c", seed=4)], LINES[:1], [*LINES, request("d")]]
)
def test_the_results_of_another_input_are_left_alone(job, whole, lines):
    job.output.write_bytes(whole[: whole.index(b"\n") + 50])
    job.input.write_bytes(jsonl(lines))
    refused(job, "results of another input")


def test_a_file_that_is_not_these_results_is_left_alone(job, whole):
    lines = whole.splitlines(keepends=True)
    for content, words in [
        (b"notes with no newline", "Line 1 of"),
        (b'{"id":"batch_req_of_openai","custom_id":"a"}\n', "not a result that lockstep batch"),
        (lines[0] + lines[2], "removed, added or moved"),
        (lines[0] + lines[1][:50] + b"\n" + lines[2], "Line 2 of"),
        (whole + lines[3], "has more lines"),
        (whole.replace(b'"version":1', b'"version":2'), "format version 2"),
    ]:
        job.output.write_bytes(content)
        refused(job, words)


def test_the_results_of_another_model_are_left_alone(job, whole, job_with, generator):
    job.output.write_bytes(whole[:-20])
    refused(job_with(served_model_name="other"), "results of another model, 'scripted'")
    generator.fingerprint = "weights-2"
    refused(job_with(), "with the fingerprint")


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_the_input_is_not_the_output(job, link):
    job.input.write_bytes(jsonl(LINES))
    getattr(job.output, link)(job.input)
    refused(job, "-i and -o are the same file")


def test_a_path_that_cannot_be_used_is_named(job):
    assert "in.jsonl: No such file" in job.batch().said
    job.input.write_bytes(jsonl(LINES))
    job.output.mkdir()
    assert "must be a regular file" in job.batch().said


def test_two_runs_do_not_share_a_file(job, whole):
    with reading_requests(str(job.input), 1000) as it, writing_results(str(job.output), it):
        refused(job, "Another run")
        assert job.verify().status == 2


@pytest.mark.parametrize("fault", [OverloadedError, UnavailableError, LockstepError])
def test_a_passing_fault_is_retried_or_stops_the_run(job, whole, generator, fault):
    generator.refusal = lambda it: fault("Not now.") if it.sampling.seed == 2 else None
    job.output.unlink()
    ended = job.batch("--retry-seconds", 0, "--max-concurrency", 1)
    assert ended.status == 1
    assert "Line 3: HTTP" in ended.said
    assert job.output.read_bytes() == b"".join(whole.splitlines(keepends=True)[:2])

    tries = itertools.count()
    generator.refusal = lambda it: fault("Not now.") if next(tries) < 3 else None
    assert job.batch().status == 0
    assert job.output.read_bytes() == whole


def test_a_server_that_is_gone_or_wants_a_key_stops_the_run(job_with, tmp_path):
    gone = Job(tmp_path, "--url", f"http://127.0.0.1:{free_port()}")
    gone.input.write_bytes(jsonl(LINES))
    gone.output.touch()
    refused(gone, "The connection failed", "--retry-seconds", 0)
    keyed = job_with(api_key="sesame")
    refused(keyed, "give its key with --api-key")
    assert keyed.batch("--api-key", "sesame").status == 0


def ask(*bodies, status=200):
    """What `Server.ask` makes of these replies, one for each try."""
    replies = iter(bodies)
    transport = httpx.MockTransport(lambda _: httpx.Response(status, json=next(replies)))
    server = Server(
        lambda: httpx.AsyncClient(base_url="http://mock", transport=transport), Settings()
    )
    server.served = Served({"base": "f1", "adapter": "f2"})
    return asyncio.run(server.ask(1, "/v1/completions", {"model": "adapter"})).body


def test_no_reply_is_kept_that_an_update_or_a_pause_has_touched():
    good = {"system_fingerprint": "f2", "choices": [{"finish_reason": "stop"}]}
    assert ask(good | {"choices": [{"finish_reason": "abort"}]}, good) == good
    for changed in ({"system_fingerprint": "f3"}, {"choices": [{"fingerprints": [{}]}]}):
        with pytest.raises(StartupError, match="changed during the run"):
            ask(good | changed)
    with pytest.raises(StartupError, match="HTTP 404: Unloaded"):
        ask({"error": {"message": "Unloaded."}}, status=404)


def test_any_number_of_lines_overtake_a_slow_one_in_flat_memory(tmp_path):
    count, size, taken = 2000, 10_000, []
    (tmp_path / "in").write_bytes(jsonl(request(str(n), prompt="x" * size) for n in range(count)))

    async def run(requests):
        last_has_run = asyncio.Event()

        async def work(it):
            if it.position == 0:
                await last_has_run.wait()
            if it.position == count - 1:
                last_has_run.set()
            return it

        await run_in_order(requests.starting_at(0), work, lambda it: taken.append(it.line), 4)

    tracemalloc.start()
    try:
        with reading_requests(str(tmp_path / "in"), 2 * size) as requests:
            asyncio.run(run(requests))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert taken == list(range(1, count + 1))
    assert peak < count * size / 4
