"""Nothing forged passes, and what cannot be told is not called forged."""

import copy
import json

import pytest

from tests.support.batches import jsonl, one_for_each_route, reply, request
from tests.support.scripted import END_TOKEN
from tests.support.scripted_gateway import CHAT
from tests.support.tool_models import TOOLS, TWO_CALLS

LINES = [request("a"), request("b", prompt=["x", "y"], n=2, echo=True), request("c", seed=None)]


@pytest.fixture
def results(job):
    return job.run(LINES)


def verdict(job, results):
    job.output.write_bytes(jsonl(results))
    ended = job.verify()
    return ended.status, ended.said.replace(f"{job.output.parent}/", "")


def test_true_results_pass_with_each_choices_ids_as_its_prediction(job, results, generator):
    generator.requests.clear()
    assert verdict(job, results) == (0, "3 verified, 0 failed, 0 cannot tell\n")
    recorded = [choice["token_ids"] for it in results for choice in reply(it)["choices"]]
    predicted = [list(it.prediction_ids) for it in generator.requests if it.max_tokens]
    assert sorted(predicted) == sorted(recorded)


def test_an_excerpt_saved_on_windows_passes(job, results):
    job.input.write_bytes(jsonl(LINES[1:]))
    job.output.write_bytes(b"\xef\xbb\xbf" + jsonl(results[1:]).replace(b"\n", b"\r\n\r\n"))
    assert job.verify().status == 0


def test_the_first_token_or_logprob_that_differs_is_named(job, results):
    choice = reply(results[1])["choices"][3]
    true, choice["token_ids"][4] = choice["token_ids"][4], 10**9
    status, said = verdict(job, results)
    assert status == 1
    assert said.splitlines() == [
        f"out.jsonl:2 'b': failed: In choice 3, token 4 is {10**9}, and the model gives {true}.",
        "2 verified, 1 failed, 0 cannot tell",
    ]
    choice["logprobs"]["token_logprobs"][-4] += 1e-12
    assert "In choice 3, token 2 has the logprob" in verdict(job, results)[1]


def test_an_answer_that_was_cut_fails(job, results):
    shorter = job.run([request("a", max_tokens=4)])[0]
    job.input.write_bytes(jsonl(LINES))
    status, said = verdict(job, [results[0] | {"response": shorter["response"]}, *results[1:]])
    assert status == 1
    assert "token 4 is missing" in said


def leaves(document, path=()):
    if isinstance(document, dict):
        for key, value in document.items():
            yield from leaves(value, (*path, key))
    elif isinstance(document, list) and document:
        yield from leaves(document[-1], (*path, -1))
    else:
        yield path, document


def test_no_field_on_any_route_can_be_changed_or_dropped(job, gateway, generator):
    said = f"<think>\nTwo.\n</think>\n\nOne moment.\n{TWO_CALLS['hermes']}"
    generator.says = [*gateway.reply("/tokenize", prompt=said)["tokens"], END_TOKEN]
    lines = [*one_for_each_route(max_tokens=3), request("tools", CHAT, tools=TOOLS, max_tokens=999)]
    lines += [request("refused", temperature="hot"), request("invalid", stream=True)]
    results = job.run(lines)
    assert reply(results[4])["choices"][0]["message"]["tool_calls"]
    assert job.verify().status == 0

    # Each forgery needs a request of its own, so the lines are run again under many ids.
    forgeries = [
        (line | {"custom_id": f"{line['custom_id']} {path} {drop}"}, path, drop)
        for line, result in zip(lines, results, strict=True)
        for path, value in leaves(result)
        if path not in (("lockstep", "input_sha256"), ("error", "line"))
        for drop in ((False,) if value is None else (False, True))
    ]
    forged = job.run([line for line, _, _ in forgeries], "--max-concurrency", 8)
    for parent, (_, (*steps, last), drop) in zip(forged, forgeries, strict=True):
        for step in steps:
            parent = parent[step]
        if drop:
            del parent[last]
        else:
            value = parent[last]
            parent[last] = (
                value + {str: "x", int: 1, float: 1e-9}[type(value)]
                if (type(value) in (str, int, float))
                else "x"
            )
    status, said = verdict(job, forged)
    assert status == 1
    assert said.splitlines()[-1].startswith("0 verified")


@pytest.mark.parametrize(
    ("order", "words"),
    [
        ([0, 2], "in.jsonl:2 'b': failed: out.jsonl has no result for this request.\n2 verified"),
        ([], "no result for this request, nor for the 2 after it.\n0 verified, 3 failed"),
        ([0, 1, 2, 2], "out.jsonl:4 'c': failed: This request already has a result."),
        ([0, 0, 2], "already has a result"),
        ([1, 0, 2], "out.jsonl:2 'a': failed: It is out of order"),
    ],
)
def test_each_request_needs_one_result_in_order(job, results, order, words):
    status, said = verdict(job, [results[at] for at in order])
    assert status == 1
    assert words in said


def test_other_forged_lines_fail(job, results):
    first, error = results[0], job.run([request("a", temperature="hot")])[0]
    job.input.write_bytes(jsonl(LINES))
    twice = json.dumps(first).replace('"text":', '"text": "forged", "text":').encode()
    for line, words in [
        (first | {"custom_id": "z"}, "has no such request"),
        (first | {"response": results[2]["response"]}, "token 0 is"),
        (first | {name: error[name] for name in ("response", "error")}, "the model answers"),
        (
            first | {"response": {"status_code": 200, "body": {"choices": [3]}}},
            "token 0 is missing",
        ),
        (first | {"note": "approved"}, "note is 'approved'"),
        (twice, "the same key twice"),
        (json.dumps(first).encode()[:-9], "not a whole line of JSON"),
        (b"[]", "not a result"),
    ]:
        status, said = verdict(job, [line, *results[1:]])
        assert (status, words in said) == (1, True), said


def test_an_answer_to_a_request_that_is_refused_fails(job, results):
    job.input.write_bytes(jsonl([request("a", temperature="hot")]))
    status, said = verdict(job, results[:1])
    assert status == 1
    assert "the request is refused: temperature" in said


def test_another_fingerprint_is_never_a_pass(job, results, job_with, generator):
    newer = copy.deepcopy(results)
    newer[0]["lockstep"]["version"] = 2
    assert verdict(job, newer)[0] == 3

    status, said = verdict(job_with(served_model_name="renamed"), results)
    assert (status, "--served-model-name" in said) == (3, True)

    generator.fingerprint = "weights-2"
    elsewhere = job_with()
    status, said = verdict(elsewhere, results)
    assert status == 3
    doubt, summary = said.splitlines()
    assert "cannot tell: It names the fingerprint" in doubt
    assert summary == "0 verified, 0 failed, 3 cannot tell"
    assert verdict(elsewhere, results[:2])[0] == 1


def test_what_keeps_it_from_running_is_not_a_verdict(job):
    job.input.write_bytes(jsonl(LINES))
    ended = job.verify()
    assert ended.status == 2
    assert "out.jsonl: No such file" in ended.said
