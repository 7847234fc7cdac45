"""The page in a real browser, over the real gateway and tokenizer and a scripted generator."""

import os

import pytest
from selenium.webdriver import Keys

from tests.support import browser
from tests.support.scripted_gateway import gateway_over
from tests.support.scripted_stack import byte_ids


@pytest.fixture(scope="module")
def driver():
    if not browser.is_installed() and not os.environ.get("CI"):
        pytest.skip("chromium and chromedriver are not installed")
    with browser.chromium() as driver:
        yield driver


@pytest.fixture
def page(driver, gateway):
    yield browser.Page(driver, str(gateway.http.base_url))
    # A refused request is logged by the network, and is the page's to show.
    assert [it for it in driver.get_log("browser") if it["source"] != "network"] == []


def says(generator, text):
    generator.says = byte_ids(text)
    return len(generator.says)


def test_the_page_may_load_nothing_from_elsewhere(gateway):
    response = gateway.http.get("/")
    assert response.headers["content-type"] == "text/html; charset=utf-8"
    assert response.headers["content-security-policy"].startswith("default-src 'self';")
    assert gateway.http.get("/playground/__init__.py").status_code == 404


def test_a_chat_streams_and_goes_on(page, generator):
    generator.pause_after = 3
    page.send("chat", "Hi", max_tokens=says(generator, "Good day"))
    page.until(lambda: page.texts(".token") == list("Goo"))
    assert page.facts("#figures")["Tokens"] == "3"
    generator.resume()
    page.settle()
    figures = page.facts("#figures")
    assert figures["Seed"] == str(generator.requests[0].sampling.seed)
    assert float(figures["Tokens/s"]) > 0
    # The scripted generator calls odd ids kept guesses.
    assert page.texts(".token.kept") == [it for it in "Good day" if ord(it) % 2 == 0]
    assert figures["Accepted guesses"] == "3 (37.5% of tokens)"

    page.ask("chat", "More")
    assert page.texts("#turns > *") == ["Hi", "Good day", "More", "Good day"]
    assert bytes(it - 3 for it in generator.requests[1].prompt_ids if 3 <= it < 259).count(b"Good")


@pytest.mark.parametrize(("mode", "offset"), [("chat", "2"), ("complete", "4")])
def test_a_token_shows_its_alternatives_and_offset(page, generator, mode, offset):
    page.ask(mode, "😀!", max_tokens=says(generator, "a😀b"), alternatives=3)
    assert page.texts(".token") == ["a", "", "", "", "😀", "b"]
    page.point_at(page.all(".token")[-1])
    facts = page.facts("#facts")
    assert (facts["Token"], facts["Id"], facts["Offset"]) == ('"b"', str(3 + ord("b")), offset)
    assert facts["Kept guess"] == "yes"
    assert page.texts("#alternatives td + td")[:3] == ["86.7%", "75.1%", "65.1%"]


def test_scoring_colours_each_token_by_its_probability(page, generator):
    page.ask("score", "abd")
    assert page.texts(".token") == list("abd")
    assert page.facts("#figures") == {
        "Tokens": "3",
        "Total logprob": "-0.4286",
        "Perplexity": "1.24",
    }
    assert len({it.value_of_css_property("background-color") for it in page.all(".token")}) == 3
    assert not page.find("#replay").is_displayed()


@pytest.mark.parametrize("mode", ["chat", "complete", "score"])
def test_markup_stays_text(page, generator, mode):
    markup = "<img src=x onerror=alert(1)><b>&amp;</b>"
    page.ask(mode, markup, max_tokens=says(generator, markup))
    assert "".join(page.texts(".token")) == markup
    assert page.all("main img, main b") == []


def test_a_replay_has_the_seed_and_no_speculation_and_compares_bits(page, generator):
    page.ask("complete", "Hi", max_tokens=12)
    verdict = page.replay()
    assert verdict.startswith("All 12 tokens and their logprobs match, bit for bit.")
    first, again = generator.requests
    assert again.sampling.seed == first.sampling.seed
    assert first.speculate or not first.HasField("speculate")
    assert again.HasField("speculate")
    assert not again.speculate

    generator.logprob_of_rank = lambda rank: -rank / 7 * (1 + 2**-22)
    assert page.replay() == "The replay differs at token 0."


def test_the_keyboard_alone_will_do(page, generator):
    says(generator, "abc")
    page.press("Hi", Keys.TAB, Keys.TAB, "3", Keys.ENTER)
    page.settle()
    page.press(*[Keys.TAB] * 5)
    assert page.facts("#facts")["Token"] == '"a"'
    page.press(Keys.END, Keys.ARROW_LEFT)
    assert page.facts("#facts")["Token"] == '"b"'
    page.press(Keys.TAB, Keys.ENTER)
    page.until(lambda: "bit for bit" in page.find("#verdict").text)


def test_stopping_cancels_the_request_and_a_refusal_is_shown(page, generator):
    generator.pause_after = 2
    page.send("complete", "Hi", max_tokens=says(generator, "abcd"))
    page.until(lambda: len(page.texts(".token")) == 2)
    page.press(Keys.ESCAPE)
    generator.wait_until(running=0, cancelled=1)
    page.settle()
    assert not page.find("#replay").is_displayed()

    page.ask("complete", "Hi", max_tokens=10**6)
    assert "maximum context length" in page.find("#error").text


def test_a_server_with_a_key_asks_for_it(driver, stack, generator):
    with gateway_over(stack, api_key="sesame") as gateway:
        page = browser.Page(driver, str(gateway.http.base_url))
        assert page.find("#error").text == "This server needs its API key."
        page.press("sesam", Keys.ENTER)
        page.until(lambda: "missing or wrong" in page.find("#error").text)
        page.settle()
        page.press("e", Keys.ENTER)
        page.until(lambda: page.find("#model").text == "scripted")
        page.ask("chat", "Hi", max_tokens=says(generator, "Yes"))
        assert page.texts(".token") == list("Yes")


def test_a_narrow_screen_needs_no_sideways_scrolling(driver, gateway, generator):
    page = browser.Page(driver, str(gateway.http.base_url), width=320, height=640)
    page.ask("chat", "w" * 200, max_tokens=says(generator, "m" * 200))
    page.point_at(page.find(".token"))
    assert page.facts("#facts")["Token"] == '"m"'
    assert driver.execute_script("return document.documentElement.scrollWidth") <= 320
