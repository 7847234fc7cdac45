"""More prompts than the generator's queue holds."""

import io
import sys
from dataclasses import replace

import pytest

from lockstep import LLM, Chat, Client
from lockstep.client import _progress
from lockstep.errors import DeadlineError, InvalidRequestError
from lockstep_generator.engine.loop import Engine

PROMPTS = [f"{number} is" for number in range(40)]
PROMPTS += [[5, 6, 7], Chat([{"role": "user", "content": "Hello"}])]


@pytest.fixture(scope="module")
def narrow(model):
    with LLM(model, device="cpu", threads=1, max_num_seqs=4, max_waiting=16) as llm:
        yield llm


def without_what_varies(completion):
    for choice in completion.choices:
        choice.tokens = [replace(token, drafted=False) for token in choice.tokens]
    return replace(completion, usage=replace(completion.usage, cached_tokens=0))


@pytest.mark.parametrize("n", [1, 3])
def test_a_list_sent_in_groups_equals_one_request(llm, narrow, n):
    ask = {"n": n, "max_tokens": 4, "logprobs": 2, "prompt_logprobs": 1}
    grouped = narrow.generate(iter(PROMPTS), **ask)
    whole = llm.generate(PROMPTS, seed=grouped.seed, **ask)
    assert [it.index for it in grouped.choices] == list(range(len(PROMPTS) * n))
    assert without_what_varies(grouped) == without_what_varies(whole)


@pytest.mark.parametrize("wrong", ["", "x" * 300, "x" * 250, [5, 9999], [5, -1], Chat([]), None])
def test_a_wrong_prompt_at_the_end_is_refused_before_the_rest_run(llm, narrow, monkeypatch, wrong):
    with pytest.raises(InvalidRequestError) as alone:
        llm.generate(["a", wrong], max_tokens=8)
    added, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda *both: (added.append(both), add(*both)))
    with pytest.raises(InvalidRequestError) as refusal:
        narrow.generate([*PROMPTS, wrong], max_tokens=8)
    assert (refusal.value.message, refusal.value.param) == (alone.value.message, alone.value.param)
    assert len(added) <= 4


def test_the_timeout_is_for_the_whole_list(narrow):
    with pytest.raises(DeadlineError, match=r"in 0\.001 seconds"):
        narrow.generate(PROMPTS * 100, timeout=0.001)


@pytest.mark.parametrize(
    ("terminal", "use_tqdm", "shown"),
    [(True, None, True), (True, False, False), (False, True, False)],
)
def test_a_bar_is_drawn_on_a_terminal(narrow, monkeypatch, terminal, use_tqdm, shown):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(_progress, "_DELAY_SECONDS", 0)
    narrow.generate(PROMPTS, max_tokens=1, n=2, use_tqdm=use_tqdm)
    assert ("84/84" in screen.getvalue(), bool(screen.getvalue())) == (shown, shown)


def test_a_client_draws_none_unless_told(narrow, monkeypatch):
    screen, address = io.StringIO(), narrow.status().replicas[0].address
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(_progress, "_DELAY_SECONDS", 0)
    with Client(address, address) as client:
        client.generate(["a", "b"], max_tokens=1)
        assert not screen.getvalue()
        client.generate(["a", "b"], max_tokens=1, use_tqdm=True)
    assert "2/2" in screen.getvalue()
