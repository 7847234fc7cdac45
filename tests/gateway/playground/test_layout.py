"""What stays in sight while answers grow."""

import pytest

from tests.support import browser
from tests.support.scripted_stack import byte_ids

LINES = "line\n" * 40


def scroll_top(page):
    page.next_frame()
    return page.find("#scroller").get_property("scrollTop")


def start_long_answer(page, generator, says, mode):
    generator.pause_after = len(LINES)
    says(LINES * 2)
    page.send(mode, "Hi", max_tokens=500)
    page.until(lambda: len(page.texts(".token")) == len(LINES))


@pytest.mark.parametrize("mode", ["chat", "complete"])
def test_the_page_follows_the_stream_with_stop_and_the_box_in_reach(page, generator, says, mode):
    start_long_answer(page, generator, says, mode)
    page.until_in_sight(".figures", "#stop", "#prompt")
    halfway = scroll_top(page)
    assert halfway > 0
    generator.resume()
    page.settle()
    page.until_in_sight(".token", ".replay", "#send", "#prompt")
    assert scroll_top(page) > halfway


def test_a_reader_who_scrolls_up_is_left_there(page, generator, says):
    start_long_answer(page, generator, says, "chat")
    page.until_in_sight(".figures")
    page.run("document.getElementById('scroller').scrollTop = 100")
    page.until_in_sight("#latest", "#stop")
    generator.resume()
    page.settle()
    assert scroll_top(page) == 100
    page.click("#latest")
    page.until_in_sight(".token")
    assert not page.find("#latest").is_displayed()


def test_each_new_turn_comes_into_sight(page, says):
    says(LINES)
    for _ in range(3):
        page.run("document.getElementById('scroller').scrollTop = 0")
        page.ask("chat", "More")
        page.until_in_sight(".token", "#prompt", "#send")


def test_the_inspector_covers_neither_its_token_nor_the_replay(page, says):
    says(LINES)
    page.ask("chat", "Hi")
    page.click(".token")
    page.until_in_sight(".token", "#facts", "#prompt")
    assert "bit for bit" in page.replay()
    page.until_in_sight(".verdict")


@pytest.mark.parametrize("size", [(320, 568), (640, 320)], ids=["narrow", "short"])
def test_a_small_screen_holds_long_words_and_a_long_draft(driver, server, generator, size):
    page = browser.Page(driver, size).open(server.start(served_model_name="name" * 40))
    generator.says = byte_ids("m")
    page.ask("complete", "w" * 200 + LINES, max_tokens=200)
    page.click(".token")
    assert page.facts("#facts")["Token"] == '"m"'
    page.until_in_sight("#send", "#stop", "#toggle-settings", "#state", ".token")
    script = "return [...document.querySelectorAll('html, #scroller')].map(it => it.scrollWidth)"
    assert max(page.run(script)) <= size[0]
    page.click("#toggle-settings")
    page.until_in_sight("[name=temperature]", "#send")
