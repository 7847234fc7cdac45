"""A server that is gone, busy, slow or another one."""

import json
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import pytest

from lockstep.errors import LockstepError, OverloadedError
from tests.support.scripted_gateway import http_client
from tests.support.scripted_stack import scripted_stack
from tests.support.stack import clean_environment
from tests.support.tokenizers import write_byte_level_tokenizer
from tests.support.waiting import wait_until


@contextmanager
def gateway_process(stack, port):
    variables = {f"LOCKSTEP_{name.upper()}": it for name, it in stack.addresses.items()}
    environment = clean_environment(LOCKSTEP_PORT=str(port), **variables)

    def is_up():
        assert process.poll() is None
        with suppress(httpx.TransportError), http_client(port) as http:
            return http.get("/health").is_success

    with subprocess.Popen([sys.executable, "-m", "lockstep_gateway"], env=environment) as process:
        try:
            wait_until(is_up)
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    def write_without_template(folder):
        size = write_byte_level_tokenizer(folder)
        config = json.loads((folder / "tokenizer_config.json").read_text())
        del config["chat_template"]
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return size

    with scripted_stack(tmp_path_factory.mktemp("base"), write_without_template) as stack:
        yield stack


def start_answer(page, generator, says):
    generator.pause_after = 2
    says("abcd")
    page.send("chat", "Hi")
    page.until(lambda: page.conversation == ["Hi", "ab"])


def test_a_server_killed_mid_answer(tab, server, stack, generator, says):
    with gateway_process(stack, server.port) as process:
        page = tab.open(server.url)
        start_answer(page, generator, says)
        process.kill()
        page.settle()
    lost = "The connection to the server was lost. The answer is incomplete."
    assert page.text(".words") == lost
    page.until(lambda: page.state == "Reconnecting…")
    page.until_in_sight(".token", ".note", ".retry", "#notice")

    page.retry()
    assert page.text(".words") == "The server could not be reached. The answer is incomplete."
    assert page.conversation == ["Hi", "ab"]

    generator.resume()
    server.start()
    page.until(lambda: page.state == "Connected")
    assert page.text(".words").endswith("The server is answering now.")
    assert page.text("#notice") == ""
    page.retry()
    assert page.conversation == ["Hi", "abcd"]
    assert not page.find(".note").is_displayed()
    first, again = generator.requests
    assert (again.sampling, again.prompt_ids) == (first.sampling, first.prompt_ids)


def test_a_server_that_shuts_down_mid_answer(desktop_tab, server, generator, says):
    page = desktop_tab.open(server.start())
    start_answer(page, generator, says)
    server.stop()
    page.settle()
    assert page.text(".words") == (
        "The server was starting, shutting down, or had lost its model. The answer is incomplete."
    )
    page.until_in_sight(".note", ".retry")


def test_an_answer_says_that_it_waits_for_a_lost_generator(
    desktop_tab, server, stack, generator, says
):
    page = desktop_tab.open(server.start())
    start_answer(page, generator, says)
    stack.stop("generator")
    try:
        page.come_back()
        page.until(lambda: page.text(".words").startswith("The server has stopped answering."))
        generator.resume()
    finally:
        stack.start_generator()
    page.settle()
    assert (page.conversation, page.text(".words")) == (["Hi", "abcd"], "")


def test_a_message_sent_while_the_server_is_down(tab, server, generator, says):
    says("Yes")
    page = tab.open(server.start())
    server.stop()
    page.ask("chat", "One")
    assert page.text(".words") == page.text("#announcer") == "The server could not be reached."
    page.until(lambda: page.state == "Reconnecting…")
    page.until_in_sight(".said", ".note", ".retry")
    server.start()
    page.until(lambda: page.state == "Connected")

    page.ask("chat", "Two")
    assert page.conversation == ["One", "Two", "Yes"]
    assert page.all(".note")[0].text == (
        "The server could not be reached. The model has not seen this message."
    )
    prompt = bytes(it - 3 for it in generator.requests[0].prompt_ids if 3 <= it < 259)
    assert (b"One" in prompt, b"Two" in prompt) == (False, True)


def test_a_page_opened_before_the_model_is_ready_connects_by_itself(desktop_tab, server, stack):
    stack.stop("generator")
    try:
        page = desktop_tab.open(server.start())
        assert page.state == "Not ready"
        assert page.text("#notice").startswith("The server is not ready.")
    finally:
        stack.start_generator()
    page.until(lambda: page.text("#model") == "scripted")
    assert (page.state, page.text("#notice")) == ("Connected", "")


def test_a_429_can_be_retried(page, generator, says):
    says("Yes")
    generator.refusal = lambda request: OverloadedError("The queue is <b>full</b>.")
    page.ask("chat", "Hi")
    assert page.text(".words") == "The server was too busy to take this request."
    assert "The queue is <b>full</b>." in page.text(".detail")
    page.until_in_sight(".note", ".retry")
    generator.refusal = lambda request: None
    page.retry()
    assert page.conversation == ["Hi", "Yes"]


@pytest.mark.parametrize("tokens", [0, 2], ids=["status", "event"])
def test_a_504_can_be_retried(tab, server, generator, says, tokens):
    generator.pause_after = tokens
    says("abcd")
    page = tab.open(server.start(max_request_seconds=2 if tokens else 1))
    page.ask("chat", "Hi")
    # On a slow machine the limit may pass before the first token.
    incomplete = " The answer is incomplete." if page.all(".token") else ""
    assert page.text(".words") == f"The request ran past the server's time limit.{incomplete}"
    page.until_in_sight(".note", ".retry")
    generator.resume()
    server.start()
    page.retry()
    assert page.conversation == ["Hi", "abcd"]


def test_a_failure_mid_answer_stays_marked_as_the_chat_goes_on(page, generator, says):
    start_answer(page, generator, says)
    generator.failure = LockstepError("A step failed.")
    generator.resume()
    page.settle()
    assert page.text(".detail").startswith("A step failed.")
    generator.failure = None
    page.ask("chat", "More")
    assert page.conversation == ["Hi", "ab", "More", "abcd"]
    assert page.texts(".words") == [
        "The server failed on this request. The answer is incomplete.",
        "",
    ]
    assert not page.all(".retry")[0].is_displayed()


def test_another_model_is_named_and_is_not_a_failed_replay(tab, server, generator, says):
    says("Yes")
    page = tab.open(server.start(served_model_name="old"))
    page.ask("chat", "One")
    generator.fingerprint = "weights-2"
    says("No")
    server.start(served_model_name="new")
    assert page.replay() == (
        "This answer cannot be replayed, because the server has changed: it now runs new, not old."
    )
    page.until(lambda: page.text("#model") == "new")
    page.until_in_sight(".verdict")
    page.ask("chat", "Two")
    assert page.conversation == ["One", "Yes", "Two", "No"]
    assert page.texts(".change") == ["", "The server changed here: it now runs new, not old."]


def test_other_weights_under_the_same_name_are_a_change_too(desktop, gateway, generator, says):
    def fingerprint():
        return gateway.reply("/v1/completions", prompt="Hi")["system_fingerprint"]

    says("Yes")
    desktop.ask("chat", "One")
    old, generator.fingerprint = fingerprint(), "weights-2"
    assert desktop.replay().endswith(f"now has the fingerprint {fingerprint()}, not {old}.")


def test_the_same_weights_under_another_name_still_replay(desktop_tab, server, says):
    says("Yes")
    page = desktop_tab.open(server.start(served_model_name="old"))
    page.ask("chat", "One")
    server.start(served_model_name="new")
    page.come_back()
    page.until(
        lambda: page.text(".outdated") == "The server has changed: it now runs new, not old."
    )
    assert "bit for bit" in page.replay()


def test_a_replay_that_cannot_reach_the_server_leaves_the_answer(desktop_tab, server, says):
    says("Yes")
    page = desktop_tab.open(server.start())
    page.ask("chat", "One")
    server.stop()
    assert page.replay() == "The replay did not finish. The server could not be reached."
    assert page.conversation == ["One", "Yes"]


def test_a_model_with_no_chat_template_starts_in_complete(tab, server, base_model):
    base_model.generator.says = [3 + ord("!"), 2]
    page = tab.open(server.start(base_model))
    assert page.find("[value=complete]").is_selected()
    assert page.find("#no-chat").text == "This model has none, so it cannot chat."
    page.ask("complete", "Hi")
    assert page.conversation == ["Hi!"]
    page.ask("chat", "Hi")
    assert page.text("#notice").startswith("This model has no chat template.")
    assert (page.conversation, page.draft) == ([], "Hi")


def test_a_chat_outlasts_a_model_that_cannot_chat(desktop_tab, server, base_model, says):
    says("Yes")
    page = desktop_tab.open(server.start())
    page.ask("chat", "One")
    server.start(base_model, served_model_name="base")
    assert page.replay().endswith("it now runs base, not scripted.")
    assert page.text("#notice").startswith("This model has no chat template.")
    server.start()
    page.come_back()
    page.until(lambda: page.text("#notice") == "")
    page.ask("chat", "Two")
    assert page.conversation == ["One", "Yes", "Two", "Yes"]
