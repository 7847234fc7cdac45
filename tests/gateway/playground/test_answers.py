"""Asking, how an answer ends, and replaying it."""

import pytest
from selenium.webdriver import Keys

from tests.support.scripted import MAX_MODEL_LEN
from tests.support.scripted_stack import byte_ids


def test_the_page_may_load_nothing_from_elsewhere(gateway):
    response = gateway.http.get("/")
    assert response.headers["content-type"] == "text/html; charset=utf-8"
    assert response.headers["content-security-policy"].startswith("default-src 'self';")
    assert gateway.http.get("/playground/__init__.py").status_code == 404


def test_a_chat_streams_and_goes_on(desktop, generator, says):
    page, generator.pause_after = desktop, 3
    says("Good day")
    page.send("chat", "Hi")
    page.until(lambda: page.texts(".token") == list("Goo"))
    assert page.facts(".figures")["Tokens"] == "3"
    generator.resume()
    page.settle()
    # The scripted generator calls odd ids kept guesses.
    assert page.texts(".token.kept") == [it for it in "Good day" if ord(it) % 2 == 0]
    assert page.facts(".figures") == {
        "Tokens": "9",
        "Kept guesses": "3 (33.3%)",
        "Seed": str(generator.requests[0].sampling.seed),
    }
    assert page.text("#announcer") == "Good day"
    assert not page.find(".note").is_displayed()

    page.ask("chat", "More")
    assert page.conversation == ["Hi", "Good day", "More", "Good day"]
    assert bytes(it - 3 for it in generator.requests[1].prompt_ids if 3 <= it < 259).count(b"Good")


@pytest.mark.parametrize("mode", ["chat", "complete", "score"])
def test_markup_stays_text(desktop, says, mode):
    markup = "<img src=x onerror=alert(1)><b>&amp;</b>"
    says(markup)
    desktop.ask(mode, markup)
    desktop.reload()
    assert "".join(desktop.texts(".token")) == markup
    assert desktop.all("main img, main b") == []


def test_the_keyboard_alone_will_do(desktop, says):
    page = desktop
    says("abc")
    page.find("#prompt").send_keys("Hi", Keys.SHIFT, Keys.ENTER, Keys.NULL, "there", Keys.ENTER)
    page.settle()
    assert page.conversation == ["Hi\nthere", "abc"]
    page.find("#prompt").send_keys(Keys.SHIFT, Keys.TAB, Keys.TAB)
    assert page.facts("#facts")["Token"] == '"a"'
    page.press(Keys.END, Keys.ARROW_LEFT, Keys.ARROW_LEFT)
    assert page.facts("#facts")["Token"] == '"b"'
    page.press(Keys.TAB, Keys.ENTER)
    page.until(lambda: "bit for bit" in page.text("#announcer"))


@pytest.mark.parametrize("mode", ["chat", "complete"])
def test_an_answer_cut_by_max_tokens_says_so_and_can_be_had_whole(page, generator, says, mode):
    says("abcde")
    page.ask(mode, "Hi", max_tokens=4)
    assert page.text(".words") == "Cut off at Max tokens (4)."
    page.until_in_sight(".note")
    assert page.find(".lengthen").text == "Retry with 8 tokens"
    page.click(".lengthen")
    page.settle()
    assert "".join(page.texts(".token")) == "abcde"
    assert not page.find(".note").is_displayed()
    first, again = generator.requests
    assert (again.sampling, again.prompt_ids) == (first.sampling, first.prompt_ids)


def test_an_answer_that_fills_the_context_offers_no_more(desktop, says):
    says("abcde")
    desktop.ask("complete", "x" * (MAX_MODEL_LEN - 3), max_tokens=2)
    assert desktop.find(".lengthen").text == "Retry with 3 tokens"
    desktop.click(".lengthen")
    desktop.settle()
    assert desktop.find(".note").text == "Cut off: the model's context is full."


@pytest.mark.parametrize("how", ["button", "key"])
def test_stopping_cancels_the_request_and_marks_the_answer(page, generator, says, how):
    generator.pause_after = 2
    says("abcd")
    page.send("chat", "Hi")
    page.until(lambda: len(page.texts(".token")) == 2)
    if how == "button":
        page.click("#stop")
    else:
        page.press(Keys.ESCAPE)
    generator.wait_until(running=0, cancelled=1)
    page.settle()
    assert page.text(".words") == "You stopped this request. The answer is incomplete."
    page.until_in_sight(".note", ".retry")
    assert not page.find(".replay").is_displayed()


@pytest.mark.parametrize(
    ("name", "bad", "good", "words"),
    [
        ("max_tokens", 10**6, 9, "Max tokens: This model's maximum context length"),
        ("alternatives", 21, 2, "Alternatives: "),
        ("temperature", -1, 1, "Temperature: "),
    ],
)
def test_a_bad_setting_is_named_until_it_is_corrected(page, says, name, bad, good, words):
    says("Yes")
    page.ask("chat", "Hi", **{name: bad})
    assert page.text("#error").startswith(words)
    page.until_in_sight("#error", f"[name={name}][aria-invalid]")
    assert (page.draft, page.conversation) == ("Hi", [])
    page.fill(**{name: good})
    assert (page.text("#error"), page.all("[aria-invalid]")) == ("", [])
    page.click("#send")
    page.settle()
    assert page.conversation == ["Hi", "Yes"]


def test_a_change_of_mode_drops_the_error_and_ignores_unused_settings(desktop):
    desktop.ask("chat", "Hi", temperature=-1)
    desktop.choose("score")
    assert desktop.text("#error") == ""
    desktop.ask("score", "ab")
    assert desktop.conversation == ["ab"]


def test_a_replay_has_the_seed_and_no_speculation_and_compares_bits(desktop, generator):
    generator.says = byte_ids("ab")
    desktop.ask("complete", "Hi", max_tokens=12)
    desktop.fill(temperature=2, max_tokens=3)
    assert desktop.replay().startswith("All 12 tokens and their logprobs match, bit for bit.")
    first, again = generator.requests
    assert again.sampling == first.sampling
    assert first.speculate or not first.HasField("speculate")
    assert again.HasField("speculate")
    assert not again.speculate

    generator.logprob_of_rank = lambda rank: -rank / 7 * (1 + 2**-22)
    assert desktop.replay() == "The replay differs at token 1 of 12, under the same fingerprint."


def test_an_earlier_turn_replays_with_the_history_that_it_had(desktop, generator, says):
    says("Yes")
    for message in ("One", "Two", "Three"):
        desktop.ask("chat", message)
    desktop.all(".replay")[1].click()
    desktop.settle()
    assert generator.requests[3].prompt_ids == generator.requests[1].prompt_ids
    assert ["bit for bit" in it for it in desktop.texts(".verdict")] == [False, True, False]


def test_a_short_answer_is_not_timed(page, says):
    says("bd")
    page.ask("chat", "Hi")
    assert "Tokens/s" not in page.facts(".figures")
    assert page.replay() == (
        "All 3 tokens and their logprobs match, bit for bit. The answer is too short to time."
    )


def test_speeds_are_compared_only_where_the_comparison_means_something(desktop):
    script = """
    const answer = ([tokens, seconds]) => ({tokens: [{kept: true}], timed: {tokens, seconds}});
    return import("./playground/verdicts.js").then(({compare}) =>
        compare(answer(arguments[0]), answer(arguments[1])).words.split("bit for bit. ")[1]);
    """
    for speculative, plain, words in [
        ((100, 1), (100, 2), "Speculation was 2.0× as fast: 100.0 against 50.0 tokens/s."),
        ((100, 2), (100, 1), "Speculation was slower this time: 50.0 against 100.0 tokens/s."),
        ((100, 1), (104, 1), "Speculation was about as fast: 100.0 against 104.0 tokens/s."),
        ((15, 1), (15, 2), "The answer is too short to time."),
        ((100, 0.01), (100, 0.05), "The answer is too short to time."),
    ]:
        assert desktop.run(script, speculative, plain) == words
