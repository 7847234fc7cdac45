"""The page in a real browser, over the real gateway and tokenizer and a scripted generator."""

import os
from contextlib import ExitStack

import pytest

from tests.support import browser
from tests.support.scripted_gateway import gateway_over
from tests.support.scripted_stack import byte_ids
from tests.support.stack import free_port


@pytest.fixture(scope="session")
def shared_browser():
    if not browser.is_installed() and not os.environ.get("CI"):
        pytest.skip("chromium and chromedriver are not installed")
    with browser.chromium() as driver:
        yield driver


@pytest.fixture
def driver(shared_browser, generator):
    yield shared_browser
    shared_browser.get("about:blank")
    # A refused request is logged by the network, and is the page's to show.
    assert [it for it in shared_browser.get_log("browser") if it["source"] != "network"] == []


@pytest.fixture(params=[browser.DESKTOP, browser.PHONE], ids=["desktop", "phone"])
def tab(request, driver):
    """Not yet opened, at each width."""
    return browser.Page(driver, request.param)


@pytest.fixture
def page(tab, gateway):
    return tab.open(gateway.http.base_url)


@pytest.fixture
def desktop_tab(driver):
    """For what the width cannot affect."""
    return browser.Page(driver)


@pytest.fixture
def desktop(desktop_tab, gateway):
    return desktop_tab.open(gateway.http.base_url)


@pytest.fixture
def says(generator):
    """Scripts an answer and its end token."""

    def script(text):
        generator.says = [*byte_ids(text), 2]

    return script


class RestartableGateway:
    """Gateways that follow each other on one port."""

    def __init__(self, stack):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._stack = stack
        self._running = ExitStack()

    def start(self, stack=None, **settings):
        self.stop()
        self._running.enter_context(gateway_over(stack or self._stack, port=self.port, **settings))
        return self.url

    def stop(self):
        self._running.close()


@pytest.fixture
def server(stack):
    server = RestartableGateway(stack)
    yield server
    server.stop()
