"""Lockstep passes its own audit, on a random model whose output is mostly broken UTF-8."""

import json

import pytest

from lockstep.cli import main


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_every_probe_passes_with_a_draft_against_none(start, folders, plain, capsys, mode):
    with start(draft=folders["other"], speculate=3, logprobs_mode=mode) as server:
        against = ["--against", str(plain.http.base_url)] if mode == "raw" else []
        main(["check", str(server.http.base_url), *against, "--json"])
    results = json.loads(capsys.readouterr().out)["results"]
    assert [row for row in results if row["verdict"] != "pass"] == []
