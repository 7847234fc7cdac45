"""`lockstep batch` and `lockstep verify` on a tiny real model."""

import shutil
import signal
import subprocess
from functools import partial

import lockstep
from tests.support.batches import Job, jsonl, one_for_each_route, reply, request
from tests.support.models import edit_weights
from tests.support.stack import LOCKSTEP, clean_environment
from tests.support.waiting import wait_until


def test_llm_batch_and_the_server_give_the_same_bits(plain, folders, tmp_path):
    model, options = folders["self"], {"seed": 5, "max_tokens": 20, "temperature": 0.8, "n": 2}
    prompts = ["Hello world", "Carol has the"]
    lines = [request("many", prompt=prompts, **options), *one_for_each_route(seed=3)]
    here = Job(tmp_path, model, "--draft", model, "--speculate", 3)
    stored = reply(here.run(lines)[0])
    in_process = here.output.read_bytes()
    remote = Job(tmp_path, "--url", plain.http.base_url)
    remote.run(lines)
    assert remote.output.read_bytes() == in_process

    served = plain.complete(prompt=prompts, logprobs=0, return_token_ids=True, **options)
    assert stored["choices"] == served["choices"]
    with lockstep.LLM(model) as llm:
        completion = llm.generate(prompts, **options)
    assert completion.system_fingerprint == stored["system_fingerprint"]
    assert [[(it.id, it.logprob) for it in choice.tokens] for choice in completion.choices] == [
        list(zip(it["token_ids"], it["logprobs"]["token_logprobs"], strict=True))
        for it in stored["choices"]
    ]
    assert (here.verify().status, remote.verify().status) == (0, 0)


def test_verify_catches_a_slightly_changed_model_and_another_temperature(plain, folders, tmp_path):
    def nudge(weights):
        weights["model.norm.weight"][0] *= 1.01

    true = Job(tmp_path, "--url", plain.http.base_url)
    changed = edit_weights(shutil.copytree(folders["self"], tmp_path / "changed"), nudge)
    claimed = reply(true.run([request("a")])[0])["system_fingerprint"]
    forger = Job(tmp_path, changed, "--served-model-name", folders["self"])
    real = reply(forger.run([request("a")])[0])["system_fingerprint"]
    assert true.verify().status == 3
    true.output.write_text(true.output.read_text().replace(real, claimed))
    ended = true.verify()
    assert (ended.status, "has the logprob" in ended.said) == (1, True), ended.said

    true.run([request("a", temperature=2, max_tokens=40)])
    true.input.write_bytes(jsonl([request("a", temperature=0.5, max_tokens=40)]))
    ended = true.verify()
    assert (ended.status, "and the model gives" in ended.said) == (1, True), ended.said


def test_2000_lines_killed_three_times_end_as_if_never_killed(folders, tmp_path):
    job = Job(tmp_path, folders["self"], "--max-concurrency", 32, "--threads", 1)
    lines = [request(str(n), seed=n, max_tokens=1 + n % 4) for n in range(2000)]
    lines[700] = b"broken"
    job.run(lines)
    whole = job.output.read_bytes()
    job.output.write_bytes(b"")

    def has_written(process, size):
        return job.output.stat().st_size > size or process.poll() is not None

    for fifths in (1, 2, 3):
        command = [*LOCKSTEP, *job.arguments("batch")]
        with subprocess.Popen(command, env=clean_environment(TMPDIR=str(tmp_path))) as process:
            try:
                wait_until(partial(has_written, process, len(whole) * fifths / 5))
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
        with job.output.open("r+b") as file:  # As if the kill had come in the middle of a write.
            file.truncate(file.seek(-10 * fifths, 2))
    assert job.batch().status == 0
    assert job.output.read_bytes() == whole
