"""Every release must open the results that an earlier one wrote. Never rewrite a fixture."""

from pathlib import Path

import pytest

from tests.support.scripted_gateway import COMPLETIONS

FIXTURES = Path(__file__).parent / "fixtures"
FINGERPRINT = b"fp_of_the_scripted_model"


@pytest.fixture
def version_1(job, gateway):
    """The fingerprint follows the tokenizer's version, so the fixture has a stand-in for it."""
    here = gateway.reply(COMPLETIONS, prompt="a")["system_fingerprint"].encode()
    job.input.write_bytes((FIXTURES / "requests.jsonl").read_bytes())
    return (FIXTURES / "results_v1.jsonl").read_bytes().replace(FINGERPRINT, here)


def test_version_1_is_verified(job, version_1):
    job.output.write_bytes(version_1)
    ended = job.verify()
    assert (ended.status, ended.said) == (0, "7 verified, 0 failed, 0 cannot tell\n")


def test_version_1_is_carried_on(job, version_1):
    job.output.write_bytes(version_1[:-100])
    assert job.batch().status == 0
    assert job.output.read_bytes().startswith(b"".join(version_1.splitlines(keepends=True)[:-1]))
    assert job.verify().status == 0
