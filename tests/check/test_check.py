import itertools
import json
import re
import shlex

import httpx
import pytest

from lockstep.check.answers import read_answers
from lockstep.check.probes import PROBES
from lockstep.cli import main
from tests.check.fake import fake_server
from tests.support.stack import free_port

SEEDED = {"seed", "crowd", "neighbours", "samples"}
# Each fault, the probes that must find it, and what the first of them says.
FAULTS = [
    ("ignores_seed", SEEDED, r"Token \d+ is .* at first and .* when sent again"),
    ("always_greedy", {"seed", "samples"}, "Four seeds give the same text"),
    ("batch_changes_bits", {"crowd", "neighbours"}, "logprob of token 0.* alone and .* among 16"),
    ("penalty_leaks", {"neighbours"}, "alone and .* beside penalised requests"),
    ("same_samples", {"samples"}, "All four choices are the same"),
    ("zero_logprobs", {"logprobs"}, "Every logprob is 0.0"),
    ("logits_for_logprobs", {"logprobs"}, "probabilities add up to"),
    ("alternatives_collide", {"logprobs"}, "has 4 alternatives where 5"),
    ("scores_from_the_wrong_row", {"rescoring"}, "when generated and .* when scored"),
    ("prefill_changes_bits", {"rescoring"}, "when generated and .* when scored"),
    ("offsets_count_bytes", {"echo"}, "Token 17 is .東., but its offsets, 17 to 20"),
    ("tokens_repeat_context", {"echo"}, r"Token 1 is '\\n1', but its offsets"),
    ("stream_repeats", {"stream", "stop", "chat"}, "Token 1 is missing plain and .* streamed"),
    ("stream_leaks_stop", {"stop"}, "is missing plain and .* streamed"),
    ("ignores_stop", {"stop"}, "the text should end"),
    ("chat_repeats", {"chat"}, "plain and .* streamed"),
    (
        "last_token_has_no_entry",
        {"logprobs", "rescoring", "echo", "stream", "stop", "chat"},
        "31 tokens have logprobs, but usage counts 32",
    ),
]


@pytest.fixture
def check(capsys, monkeypatch):
    """Runs the command, and gives its status (or its one sentence) and what it printed."""
    monkeypatch.delenv("LOCKSTEP_API_KEY", raising=False)

    def run(*arguments):
        try:
            main(["check", *arguments])
        except SystemExit as end:
            return end.code, capsys.readouterr().out
        return 0, capsys.readouterr().out

    return run


@pytest.fixture
def audit(check):
    """The rows that did not pass, by verdict and probe."""

    def run(*arguments):
        status, printed = check(*arguments, "--json")
        report, found = json.loads(printed), {}
        for row in report["results"]:
            found.setdefault(row["verdict"], {})[row["probe"]] = row
        assert status == (not report["ok"]) == bool(found.keys() & {"wrong", "no answer"})
        return {verdict: rows for verdict, rows in found.items() if verdict != "pass"}

    return run


def names(found):
    return {verdict: set(rows) for verdict, rows in found.items()}


def test_every_probe_has_a_fault_that_it_finds():
    assert set().union(*(probes for _, probes, _ in FAULTS)) == {name for name, *_ in PROBES}


@pytest.mark.parametrize("path", ["", "/v1/", "/v1/chat/completions"])
def test_a_right_server_passes(check, path):
    with fake_server() as url:
        status, table = check(url + path)
    assert status == 0
    assert table.startswith(f"Checking it's $fake at {url}/v1/completions\n")
    assert table.endswith(f"\n{len(PROBES)} pass\n")


@pytest.mark.parametrize(("fault", "probes", "words"), FAULTS, ids=[it[0] for it in FAULTS])
def test_a_fault_is_found_by_its_probes_and_no_others(audit, fault, probes, words):
    with fake_server(fault) as url:
        found = audit(url)
    assert names(found) == {"wrong": probes}
    assert re.search(words, next(iter(found["wrong"].values()))["detail"])
    assert all(row["curl"] for row in found["wrong"].values())


def refusing(*words, status=400, message="No."):
    def refusal(path, body):
        return (status, message) if any(it in body or it == path for it in words) else None

    return refusal


@pytest.mark.parametrize(
    ("faults", "refusal", "unsupported"),
    [
        (["ignores_logprobs"], refusing(), {"logprobs", "rescoring", "echo"}),
        (["ignores_echo"], refusing(), {"rescoring", "echo"}),
        (["no_ids"], refusing(), {"rescoring"}),
        ([], refusing("logprobs", status=422), {"logprobs", "rescoring", "echo"}),
        ([], refusing("repetition_penalty", "n", "return_token_ids"), {"samples", "rescoring"}),
        ([], refusing("/v1/completions", status=404), {"rescoring", "echo"}),
        ([], refusing("/v1/chat/completions", status=404), {"chat"}),
    ],
)
def test_what_is_not_supported_is_no_failure(audit, faults, refusal, unsupported):
    with fake_server(*faults, refusal=refusal) as url:
        assert names(audit(url)) == {"not supported": unsupported}


def test_a_server_with_only_chat_and_no_logprobs_is_still_audited(audit):
    with fake_server("ignores_seed", refusal=refusing("/v1/completions", "logprobs")) as url:
        assert set(audit(url)["wrong"]) == SEEDED


def test_a_crash_is_wrong_and_an_absence_is_no_answer(audit):
    with fake_server(refusal=refusing("logprobs", status=500)) as url:
        assert names(audit(url)) == {"wrong": {"logprobs", "rescoring", "echo"}}
    with fake_server(refusal=refusing("n", status=503)) as url:
        assert names(audit(url)) == {"no answer": {"samples"}}
    with fake_server(refusal=refusing("n", status=200, message="Out of memory")) as url:
        assert "Out of memory" in audit(url)["wrong"]["samples"]["detail"]


def test_a_busy_server_is_asked_again(audit):
    turns = itertools.count()
    with fake_server(refusal=lambda *_: (429, "Later.") if next(turns) in (5, 6) else None) as url:
        assert audit(url) == {}


def test_against_shows_the_first_token_that_differs(audit):
    with fake_server() as url, fake_server() as same, fake_server("draft_changes_samples") as other:
        assert audit(url, "--against", same) == {}
        found = audit(url, "--against", other)
        row = found["wrong"]["against-seeded"]
        ours, theirs = (pasted(curl)["choices"][0]["text"] for curl in row["curl"])
    assert names(found) == {"wrong": {"against-seeded"}}
    at = next(i for i, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b)
    a, b = (f"{text[at]!r} (id {ord(text[at])})" for text in (ours, theirs))
    assert row["detail"] == f"Token {at} is {a} at {url}/v1 and {b} at {other}/v1."


def pasted(curl):
    _, url, *_, body = shlex.split(curl)
    assert json.loads(body)["model"] == "it's $fake"
    return httpx.post(url, content=body).json()


def test_keys_are_sent_and_never_printed(check):
    with fake_server("same_samples", key="sesame") as url, fake_server(key="other") as other:
        assert check(url)[0].endswith("HTTP 401: give its key with --api-key.")
        keys = ("--api-key", "sesame", "--against", other)
        assert check(url, *keys)[0].endswith("HTTP 401: give its key with --against-api-key.")
        status, table = check(url, *keys, "--against-api-key", "other")
    assert (status, "sesame" in table) == (1, False)
    assert re.search(r"\nWRONG +samples ", table)
    assert re.search(r'\n  curl .* -H "Authorization: Bearer \$LOCKSTEP_API_KEY" -d ', table)


def test_a_servers_words_cannot_steer_the_terminal(check):
    with fake_server(refusal=refusing("n", message="\x1b[2J\x9b\rpass")) as url:
        _, table = check(url)
    assert "samples: HTTP 400: \\x1b[2J\\x9b pass\n" in table


def test_a_server_that_is_not_there_is_one_sentence(check):
    status, printed = check(f"http://127.0.0.1:{free_port()}")
    assert re.fullmatch(r"lockstep check: Cannot check \S+: The connection failed: .*", status)
    assert not printed


@pytest.mark.parametrize(
    "names", [["reasoning"], ["reasoning_content"], ["reasoning", "reasoning_content"]]
)
def test_reasoning_is_compared_once_under_either_name(names):
    message = dict.fromkeys(names, "Hm. ") | {"content": "Yes."}
    (answer,) = read_answers([json.dumps({"choices": [{"message": message}]})], "curl")
    assert answer.text == "Hm. Yes."
