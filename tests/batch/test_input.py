"""Files as people save them, and lines that are wrong."""

import json

import pytest

from lockstep.batch.routes import ROUTES
from tests.support.batches import MESSAGES, jsonl, one_for_each_route, reply, request

LINES = [request("a", prompt="é \u2028 日本"), request("b"), request("c")]
CLEAN = jsonl(LINES)


def test_every_route_gives_the_servers_reply_with_what_verify_needs(job, gateway):
    lines = one_for_each_route()
    results = job.run(lines)
    assert [it["custom_id"] for it in results] == [it["custom_id"] for it in lines]
    for line, result in zip(lines, results, strict=True):
        served = gateway.reply(line["url"], **line["body"], return_token_ids=True)
        stored = reply(result)
        assert (result["error"], result["response"]["status_code"]) == (None, 200)
        assert (stored["seed"], stored["system_fingerprint"]) == (1, served["system_fingerprint"])
        ids = [it.get("choices", [it])[0]["token_ids"] for it in (stored, served)]
        assert ids[0] == ids[1]
        (tokens,) = ROUTES[line["url"]].tokens(stored)
        assert [type(it) for it in tokens.logprobs] == [float] * len(ids[0])


def test_nothing_that_depends_on_timing_is_stored(job, generator):
    cached = {"cache_control": {"type": "ephemeral"}}
    timed = {"return_speculation": True, "prediction": {"type": "content", "content": "Hello"}}
    lines = [*one_for_each_route(**timed), request("cached", MESSAGES, **cached)]
    first = job.run(lines)
    generator.cached_tokens = lambda request: 2
    assert job.run(lines, "--max-concurrency", 1) == first
    stored = job.output.read_text()
    assert "prediction_tokens" not in stored
    assert '"drafted":[' not in stored
    times = [value for it in first for name, value in reply(it).items() if name.endswith("ed_at")]
    assert not any([*times, reply(first[0])["created"]])


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        b"\n" + CLEAN.replace(b"\n", b"\n \t\r\n\n"),
        CLEAN.rstrip(),
        CLEAN.replace(b"\n{", b"\n\xef\xbb\xbf{"),
        jsonl(json.dumps(it, ensure_ascii=False, separators=",:").encode() for it in LINES),
        jsonl(json.dumps(it, sort_keys=True).encode() for it in LINES),
    ],
    ids=["BOM", "CRLF", "blank lines", "no last newline", "joined", "unescaped", "sorted"],
)
def test_a_file_as_people_save_it_gives_the_same_bytes(job, saved):
    job.run(CLEAN)
    clean = job.output.read_bytes()
    job.run(saved)
    assert job.output.read_bytes() == clean


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (CLEAN.decode().encode("utf-16"), "Save it as UTF-8"),
        (CLEAN.decode().encode("utf-16-be"), "Save it as UTF-8"),
        (json.dumps(LINES).encode(), "is a JSON array"),
        (json.dumps(LINES, indent=2).encode(), "is a JSON array"),
        (json.dumps(LINES[0], indent=2).encode(), "each must be one whole JSON object"),
        (CLEAN + b"\n" + jsonl([request("b")]), "Lines 2 and 5 of"),
        (b"\xef\xbb\xbf\n\n", "has no requests"),
        (jsonl([request("a", model="gpt-4o")]), "asks for 'gpt-4o'"),
    ],
    ids=["UTF-16", "UTF-16 BE", "array", "long array", "indented", "repeat", "empty", "model"],
)
def test_a_file_that_is_wrong_as_a_whole_is_named(job, saved, words):
    job.input.write_bytes(saved)
    ended = job.batch()
    assert ended.status == 1
    assert words in ended.said
    assert not job.output.exists() or not job.output.read_bytes()


def test_a_bad_line_gets_its_own_error_and_the_rest_run(job):
    bad = [
        (b'{"custom_id": "cut', "not valid JSON"),
        (b'{"custom_id": "caf\xe9"}', "not valid UTF-8, at column 19"),
        (b"[1]", "must be a JSON object"),
        (b"[" * 3000, "more than 256 levels"),
        (b'{"seed": %b}' % (b"1" * 4500), "too many digits"),
        (request("long", prompt="x" * 20_000), "--max-body-bytes"),
        (request(7), "custom_id must be a string"),
        (request("get") | {"method": "GET"}, "method must be POST"),
        (request("pause") | {"url": "/pause"}, "url must be one of /v1/chat/completions"),
        (request("bodiless") | {"body": None}, "body is required"),
        (request("streamed", stream=True), "stream must be false"),
        (request("cold", temperature="hot"), "temperature"),
        (request("nan", max_tokens=float("nan")), "max_tokens"),
        (request("\ud800", prompt="\ud800"), "surrogate"),
        (request("other", model="gpt-4o"), "does not exist"),
        (request("anthropic", MESSAGES, max_tokens="many"), "max_tokens"),
    ]
    lines = [request("first"), b"", *(line for line, _ in bad), request("last")]
    first, *errors, last = job.run(lines, "--max-body-bytes", 5000)
    assert (first["error"], last["error"], last["custom_id"]) == (None, None, "last")
    for number, (result, (_, words)) in enumerate(zip(errors, bad, strict=True), 3):
        assert result["error"]["line"] == number
        assert words in result["error"]["message"]
    assert job.verify("--max-body-bytes", 5000).status == 0


def test_users_text_stays_text_on_the_terminal(job):
    escape = "\x1b]0;owned\x07\x9b2J\n"
    job.input = job.input.with_name(f"in{escape}")
    job.input.write_bytes(jsonl([request(escape), request("b", logit_bias={escape: 1})]))
    said = job.batch().said
    job.output.write_bytes(job.output.read_bytes().replace(b'"text":"', b'"text":"\\u001b[2J'))
    said += job.verify().said
    job.input.write_bytes(jsonl([request(escape)] * 2))
    said += job.batch().said
    assert said.count("owned") >= 4
    assert all(line.isprintable() and not line.startswith("'") for line in said.split("\n"))
