"""The conversation outlasts a key, a change of mode and a reload."""

import json

from selenium.webdriver import Keys

STORED = "return sessionStorage.getItem('lockstep-playground /')"
# Leaves about that many characters of the quota free.
FILL_STORAGE = """
sessionStorage.setItem("spare", "x".repeat(arguments[0]));
for (let size = 2 ** 23; size >= 1; size /= 2) {
  try { sessionStorage.setItem(size, "x".repeat(size)); } catch {}
}
sessionStorage.removeItem("spare");
"""


def enter_key(page, key):
    page.until_in_sight("#key")
    page.run("arguments[0].value = arguments[1]", page.find("#key"), key)
    page.find("#key").send_keys(Keys.ENTER)


def test_a_chat_outlasts_a_restart_with_a_key(tab, server, generator, says):
    says("Yes")
    page = tab.open(server.start())
    page.ask("chat", "One")
    server.start(api_key="sesame")
    page.ask("chat", "Two")
    assert page.text(".words") == "The server asked for its API key."
    enter_key(page, "sesam")
    page.until(lambda: page.text("#key-error") == "The server did not accept that key.")
    page.press("e")
    assert page.text("#key-error") == ""
    page.press(Keys.ENTER)
    # The message that was waiting goes out, after the earlier turn.
    page.until(lambda: page.conversation == ["One", "Yes", "Two", "Yes"])
    page.settle()
    first, second = (list(it.prompt_ids) for it in generator.requests)
    assert second[: len(first)] == first
    assert not page.find("#unlock").is_displayed()

    page.reload()
    assert (page.state, page.conversation) == ("Needs a key", ["One", "Yes", "Two", "Yes"])
    everything = "JSON.stringify([sessionStorage, localStorage, document.cookie, location.href])"
    assert "sesame" not in page.run(f"return {everything}")


def test_a_pasted_key_loses_what_came_with_it(tab, server):
    url = server.start(api_key="sesame")
    for pasted in ("sesame ", "\t\u00a0sesame\u200b", "Bearer sesame"):
        page = tab.open(url)
        assert page.driver.switch_to.active_element == page.find("#key")
        enter_key(page, "sésame")
        assert page.text("#key-error").startswith("A key has only ASCII")
        enter_key(page, pasted)
        page.until(lambda: tab.text("#model") == "scripted")


def test_each_mode_keeps_its_turns_and_draft_through_a_reload(page, generator, says):
    says("Yes")
    page.ask("chat", "One", temperature=0.5, max_tokens=2)
    verdict = page.replay()
    page.fill(prompt="Half a thou")
    page.ask("score", "abc")
    page.ask("complete", "Go")
    page.fill(prompt="Go on")
    for _ in range(2):
        assert (page.conversation, page.draft) == (["GoYe"], "Go on")
        page.choose("score")
        assert (page.conversation, page.draft) == (["abc"], "abc")
        page.choose("chat")
        assert (page.conversation, page.draft) == (["One", "Ye"], "Half a thou")
        assert (page.text(".words"), page.text(".verdict")) == (
            "Cut off at Max tokens (2).",
            verdict,
        )
        page.choose("complete")
        page.reload()

    page.choose("chat")
    assert page.replay() == verdict
    page.ask("chat", "Two")
    first, last = generator.requests[0], generator.requests[-1]
    assert last.prompt_ids[: len(first.prompt_ids)] == first.prompt_ids
    assert (last.sampling.temperature, last.max_tokens) == (0.5, 2)


def test_an_answer_goes_on_in_another_mode_and_a_reload_marks_it(desktop, generator, says):
    page, generator.pause_after = desktop, 2
    says("abcd")
    page.send("chat", "One")
    page.until(lambda: page.conversation == ["One", "ab"])
    page.reload()
    generator.wait_until(running=0, cancelled=1)
    assert page.conversation == ["One", "ab"]
    assert page.text(".words") == (
        "The page was reloaded during this request. The answer is incomplete."
    )
    page.click(".retry")
    generator.wait_until(running=1)
    page.choose("score")
    generator.resume()
    page.settle()
    assert page.conversation == []
    page.choose("chat")
    assert page.conversation == ["One", "abcd"]


def test_clear_empties_one_mode_and_can_be_undone(desktop, says):
    says("Yes")
    desktop.ask("score", "abc")
    desktop.ask("chat", "One")
    desktop.click("#clear")
    assert desktop.conversation == []
    desktop.click("#undo")
    assert desktop.conversation == ["One", "Yes"]
    desktop.click("#clear")
    desktop.reload()
    assert desktop.conversation == []
    desktop.choose("score")
    assert desktop.conversation == ["abc"]


def test_a_stored_state_that_cannot_be_read_is_dropped(desktop, gateway, says):
    says("Yes")
    desktop.ask("chat", "One")
    good = desktop.run(STORED)
    assert desktop.open(gateway.http.base_url, good).conversation == ["One", "Yes"]
    other_shapes = [
        good.replace('"tokens":[', '"tokens":[null,'),
        good.replace('"timed"', '"clock"'),
        json.dumps(json.loads(good) | {"mode": "paint"}),
    ]
    for stored in (good[:-9], "null", *other_shapes):
        assert desktop.open(gateway.http.base_url, stored).conversation == []
    desktop.ask("chat", "Two")
    assert desktop.conversation == ["Two", "Yes"]


def test_alternatives_go_first_when_storage_is_short(desktop, says):
    says("abcdefghij" * 5)
    desktop.run(FILL_STORAGE, 12_000)
    desktop.ask("chat", "One", alternatives=20)
    assert desktop.text("#notice") == ""
    desktop.reload()
    assert desktop.conversation == ["One", "abcdefghij" * 5]
    desktop.all(".token")[0].click()
    assert "no room to keep alternatives" in desktop.text("#remark")
    assert desktop.replay().startswith("All 51 tokens and their logprobs match")


def test_with_no_room_in_storage_the_page_works_and_warns(page, says):
    says("abcdefghij" * 5)
    page.run(FILL_STORAGE, 1000)
    page.ask("chat", "One")
    assert page.conversation == ["One", "abcdefghij" * 5]
    assert page.text("#notice").endswith("a reload would lose it.")
    page.reload()
    assert page.conversation == []
