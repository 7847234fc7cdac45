"""The playground in headless Chromium."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

# Chromium calls no host but the page's.
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
DESKTOP = (1100, 800)
PHONE = (360, 640)

# The element is wholly on the screen, and nothing covers its top, middle or bottom.
_IN_SIGHT = """
const element = [...document.querySelectorAll(arguments[0])].at(-1);
const box = element.getBoundingClientRect();
const shows = (y) => element.contains(document.elementFromPoint(box.left + box.width / 2, y));
return box.height > 0 && box.left >= 0 && box.right <= innerWidth
    && [box.top + 2, box.top + box.height / 2, box.bottom - 2].every(shows);
"""
_FILL = """
const field = document.querySelector(`[name=${arguments[0]}]`);
field.value = arguments[1];
field.dispatchEvent(new Event("input"));
"""


def is_installed():
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


@contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.set_script_timeout(60)
        yield driver


class Page:
    """Where a selector matches several elements, `find`, `text` and `in_sight` take the last."""

    def __init__(self, driver, size=DESKTOP):
        self.driver = driver
        width, height = size
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def open(self, url, stored=None):
        """Opens the page as in a new tab, or with `stored` as all that it finds in storage."""
        self.driver.get(f"{url}/playground/icon.svg")
        self.run("sessionStorage.clear()")
        if stored is not None:
            self.run("sessionStorage.setItem('lockstep-playground /', arguments[0])", stored)
        self.driver.get(str(url))
        self.until(lambda: self.state != "Connecting…")
        return self

    def reload(self):
        self.driver.refresh()
        self.until(lambda: self.state != "Connecting…")

    def run(self, script, *arguments):
        """Waits for the script's promise, if it returns one."""
        return self.driver.execute_script(script, *arguments)

    def find(self, selector):
        return self.all(selector)[-1]

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(it => it.textContent)"
        return self.run(script, selector)

    def text(self, selector):
        return self.texts(selector)[-1]

    def facts(self, selector):
        """A <dl> as a dict."""
        return dict(zip(self.texts(f"{selector} dt"), self.texts(f"{selector} dd"), strict=True))

    def in_sight(self, selector):
        return self.run(_IN_SIGHT, selector)

    @property
    def state(self):
        return self.text("#state")

    @property
    def draft(self):
        return self.find("#prompt").get_property("value")

    @property
    def conversation(self):
        return self.texts(".said:not([hidden]), .answer:not(:empty)")

    def until(self, condition):
        return WebDriverWait(self.driver, 60, 0.05).until(lambda _: condition())

    def until_in_sight(self, *selectors):
        self.until(lambda: all(map(self.in_sight, selectors)))

    def come_back(self):
        """Spares the wait for the page's next check of the server."""
        self.run("document.dispatchEvent(new Event('visibilitychange'))")

    def next_frame(self):
        """Returns once the page has handled any scroll or change of size."""
        self.run("return new Promise(it => requestAnimationFrame(() => requestAnimationFrame(it)))")

    def settle(self):
        self.until(lambda: self.find("#stop").get_attribute("aria-disabled") == "true")

    def press(self, *keys):
        webdriver.ActionChains(self.driver, duration=0).send_keys(*keys).perform()

    def click(self, selector):
        self.next_frame()
        self.find(selector).click()

    def point_at(self, element):
        webdriver.ActionChains(self.driver, duration=0).move_to_element(element).perform()

    def choose(self, mode):
        self.find(f"[name=mode][value={mode}]").click()

    def fill(self, **fields):
        """By script, because the driver cannot type an emoji."""
        for name, value in fields.items():
            self.run(_FILL, name, value)

    def send(self, mode, prompt, **settings):
        """Fills in the form and submits it, without waiting for the answer."""
        self.choose(mode)
        self.fill(prompt=prompt, **settings)
        self.find("#send").click()

    def ask(self, mode, prompt, **settings):
        self.send(mode, prompt, **settings)
        self.settle()

    def retry(self):
        self.click(".retry")
        self.settle()

    def replay(self):
        self.click(".replay")
        self.settle()
        return self.text(".verdict")
