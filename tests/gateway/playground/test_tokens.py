"""How tokens are drawn and inspected."""

import pytest
from selenium.webdriver import Keys

from tests.support.scripted_stack import byte_ids

CHARACTERS = ["東", "京", " ", "🇫🇷", "🇩🇪", "e\u0301", "👩‍👩‍👧", "👍🏽", "कि", "한", "1️⃣", "!"]


@pytest.mark.parametrize(("mode", "offset"), [("chat", "2"), ("complete", "4")])
def test_a_token_shows_its_alternatives_and_offset(desktop, says, mode, offset):
    says("a😀b")
    desktop.ask(mode, "😀!", alternatives=3)
    desktop.point_at(desktop.all(".token")[2])
    facts = desktop.facts("#facts")
    assert (facts["Token"], facts["Id"], facts["Offset"]) == ('"b"', str(3 + ord("b")), offset)
    assert facts["Kept guess"] == "yes"
    assert desktop.texts("#alternatives td + td") == ["86.7%", "75.1%", "65.1%", "<0.01%"]
    assert desktop.texts(".chosen td") == ['"b"', "<0.01%"]


@pytest.mark.parametrize("mode", ["chat", "complete", "score"])
def test_no_character_is_split_between_tokens(page, says, mode):
    text = "".join(CHARACTERS)
    says(text)
    page.ask(mode, text)
    assert page.texts(".token:not([data-label])") == CHARACTERS
    assert len(page.all(".token[data-label]")) == (mode != "score")


def test_a_token_that_straddles_characters_joins_them(desktop):
    # In this tokenizer " é" is one token, and so is its start, a space and half a character.
    desktop.ask("score", "a àb")
    assert desktop.texts(".token") == ["a", " à", "b"]


@pytest.mark.parametrize("mode", ["chat", "complete"])
def test_bytes_that_never_make_a_character_can_be_seen(desktop, generator, mode):
    generator.says = byte_ids(b"a\x80b\xe6\x9d")
    desktop.ask(mode, "Hi", max_tokens=5)
    assert desktop.texts(".token") == ["a", "\ufffd", "b", "\ufffd"]


def test_each_token_of_a_character_can_be_inspected(page, says):
    says("東a")
    page.ask("chat", "Hi")
    page.all(".token")[0].click()
    assert page.facts("#facts")["Token"] == r"bytes:\xe6"
    assert page.text("#remark") == "Token 1 of the 3 that make up “東”."
    page.press(Keys.ARROW_RIGHT)
    assert page.facts("#facts")["Token"] == r"bytes:\x9d"
    page.click("#parts button")
    assert page.facts("#facts")["Token"] == r"bytes:\xb1"


@pytest.mark.parametrize("mode", ["chat", "complete"])
def test_special_tokens_are_named_and_the_end_token_is_explained(page, generator, mode):
    generator.says = [1, 2]
    page.ask(mode, "Hi")
    special, end = page.all(".token")
    special.click()
    assert page.facts("#facts")["Token"] == special.get_attribute("data-label") == "<|im_start|>"
    assert page.text("#remark") == "A special token. It adds no text."
    end.click()
    assert page.facts("#facts")["Token"] == end.get_attribute("data-label") == "<|im_end|>"
    assert page.text("#remark") == "The end token: the model chose to stop here."
    names = page.texts("#alternatives td:first-child")
    assert (names[0], len(names)) == ("<|im_end|>", 5)


def test_scoring_colours_each_token_but_the_first_which_has_no_score(page):
    page.ask("score", "abd")
    assert page.facts(".figures") == {
        "Tokens": "3",
        "Scored": "2",
        "Total logprob": "-0.4286",
        "Perplexity": "1.24",
    }
    first, *others = page.all(".token")
    assert len({it.value_of_css_property("background-color") for it in others}) == 2
    hatched = [it.value_of_css_property("background-image") != "none" for it in (first, *others)]
    assert hatched == [True, False, False]
    first.click()
    assert page.facts("#facts")["Probability"] == "none"
    assert page.text("#remark") == "The first token has no score, because nothing comes before it."
    assert not page.find(".replay").is_displayed()
    assert not page.find(".note").is_displayed()


@pytest.mark.parametrize("served", ["sentencepiece"], indirect=True)
def test_an_added_bos_and_prefix_space_are_labelled(desktop):
    desktop.ask("score", "xy")
    labels = [it.get_attribute("data-label") for it in desktop.all(".token")]
    assert labels == ["<s>", "no text", None, None]
    assert desktop.texts(".token.unscored") == [""]
